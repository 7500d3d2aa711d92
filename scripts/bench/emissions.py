"""Save a Hugging Face CTC model's output on a LibriSpeech folder, for the decoder benchmarks.

    python scripts/bench/emissions.py LibriSpeech/test-clean test-clean.npz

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
    import soundfile
    import torch
    from transformers import AutoModelForCTC, AutoProcessor

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--model", default="facebook/wav2vec2-base-960h")
    parser.add_argument("--limit", type=int, help="utterances, spread over the speakers")
    args = parser.parse_args()

    transcripts = sorted(args.corpus.rglob("*.trans.txt"))
    lines = [
        (path.parent, *line.split(" ", 1)) for path in transcripts for line in path.read_text().splitlines()
    ]
    folders, ids, references = zip(*[lines[row] for row in spread(len(lines), args.limit)], strict=True)
    processor = AutoProcessor.from_pretrained(args.model)
    model = AutoModelForCTC.from_pretrained(args.model).eval()
    model.lm_head.register_forward_hook(  # In bfloat16 the logits would be too coarse to rank paths.
        lambda head, inputs, _: (inputs[0].double() @ head.weight.double().T + head.bias).float()
    )
    logits = []
    for folder, name in zip(folders, ids, strict=True):
        audio, rate = soundfile.read(next(folder.glob(f"{name}.*")), dtype="float32")
        inputs = processor(audio, sampling_rate=rate, return_tensors="pt").input_values
        with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
            logits.append(model(inputs).logits[0].numpy())
    vocabulary = processor.tokenizer.convert_ids_to_tokens(range(model.config.vocab_size))
    seconds = model.config.inputs_to_logits_ratio / rate
    Emissions(logits, list(ids), list(references), vocabulary, model.config.pad_token_id, seconds).save(
        args.output
    )


if __name__ == "__main__":
    main()
