"""Save a CTC model's output on a corpus, for the decoder benchmarks.

    python scripts/bench/emissions.py LibriSpeech/test-clean test-clean.npz [--model MODEL]

The .npz holds `logits` [all frames, V], `lengths` [N], `ids` [N], `references` [N], `vocabulary` [V],
`blank` and `frame_seconds`. `Emissions(...).save(path)` writes the same for any other model.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path

import numpy as np


@dataclass
class Emissions:
    logits: list[np.ndarray]
    ids: list[str]
    references: list[str]
    vocabulary: list[str]
    blank: int = 0
    frame_seconds: float = 0.02

    @property
    def seconds(self) -> float:
        return sum(map(len, self.logits)) * self.frame_seconds

    def save(self, path: Path) -> None:
        packed = {"logits": np.concatenate(self.logits), "lengths": [len(x) for x in self.logits]}
        np.savez(path, **vars(self) | packed)

    @classmethod
    def load(cls, path: Path, limit: int | None = None) -> "Emissions":
        """The file's utterances, or `limit` of them at even steps."""
        file = np.load(path)
        logits = np.split(file["logits"].astype(np.float32), np.cumsum(file["lengths"])[:-1])
        rows = spread(len(logits), limit)
        return cls(
            [logits[row] for row in rows],
            file["ids"][rows].tolist(),
            file["references"][rows].tolist(),
            file["vocabulary"].tolist(),
            int(file["blank"]),
            float(file["frame_seconds"]),
        )


def spread(count: int, limit: int | None) -> np.ndarray:
    return np.linspace(0, count, min(limit or count, count), endpoint=False).astype(int)


def main() -> None:
    import torch

    import asrkit
    from asrkit.data.audio import read_utterance
    from asrkit.data.importers import load_corpus

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--model", default="facebook/wav2vec2-base-960h")
    parser.add_argument("--limit", type=int, help="take this many utterances, at even steps")
    args = parser.parse_args()

    recognizer, corpus = asrkit.load(args.model, "cpu"), load_corpus(args.corpus, split="test")
    model, utterances = recognizer.model, list(corpus.select(spread(len(corpus), args.limit)))
    outputs = []
    for utterance in utterances:
        audio = torch.from_numpy(read_utterance(utterance, model.sample_rate))
        with torch.inference_mode():
            encoded, _ = model.encode(audio[None], torch.tensor([len(audio)]))
            outputs.append(model.ctc.log_probs(encoded)[0].numpy())
    ids, references = [u.id for u in utterances], recognizer.normalizer.many(u.text for u in utterances)
    tokens = recognizer.tokenizer.vocabulary.tokens
    Emissions(outputs, ids, references, tokens, 0, model.frame_seconds).save(args.output)


if __name__ == "__main__":
    main()
