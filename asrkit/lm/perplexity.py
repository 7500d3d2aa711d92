"""How well a language model predicts a text."""

import math
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from asrkit.iteration import batched
from asrkit.lm.ngram import NgramLM
from asrkit.lm.text import LmText, encode, in_units, normalized
from asrkit.lm.units import BOUNDARIES
from asrkit.text.normalize import Normalizer
from asrkit.text.tokenizers import Tokenizer
from asrkit.text.vocabulary import WORD_START

_NAMES = {"word": "words", "char": "characters", "token": "tokens"}
_BATCH_TOKENS = 4000


@dataclass
class Perplexity:
    """Sums over a text, in natural logs. Each sentence's end is predicted too, as in KenLM."""

    unit: str
    sentences: int = 0
    units: int = 0
    score: float = 0.0
    known_score: float = 0.0
    unknown: Counter[str] = field(default_factory=Counter)

    def as_dict(self) -> dict[str, Any]:
        predictions, unknown = self.units + self.sentences, self.unknown.total()
        return {
            "perplexity": _exp(-self.score / predictions),
            "perplexity_without_unknown": _exp(-self.known_score / (predictions - unknown)),
            "unit": self.unit,
            "sentences": self.sentences,
            "units": self.units,
            "unknown": unknown,
            "commonest_unknown": dict(self.unknown.most_common(10)),
        }

    def summary(self) -> str:
        facts, name = self.as_dict(), _NAMES[self.unit]
        first = f"Perplexity {facts['perplexity']:.2f} on {self.sentences:,} sentences, {self.units:,} {name}"
        if not self.unknown:
            return f"{first}, none unknown"
        commonest = ", ".join(f"{unit} ({count:,})" for unit, count in facts["commonest_unknown"].items())
        return (
            f"{first}\nPerplexity {facts['perplexity_without_unknown']:.2f} without the {facts['unknown']:,} "
            f"unknown {name} ({facts['unknown'] / self.units:.2%}), such as: {commonest}"
        )


def perplexity(
    lm: NgramLM,
    text: LmText,
    unit: str | None = None,
    tokenizer: Tokenizer | None = None,
    match_case: bool = True,
) -> Perplexity:
    """Score `text` in the LM's own units and, with `match_case`, in the letter case that it knows best."""
    result = Perplexity(unit or _unit_of(lm))
    split = partial(in_units, unit=result.unit, tokenizer=tokenizer)
    boundary = next((mark for mark in BOUNDARIES if mark in lm), "")
    sentences = text.sentences
    if match_case and result.unit != "token":  # A tokenizer has its own case.

        def strangers(normalizer: Normalizer) -> int:
            return sum(unit not in lm for unit in " ".join(split(normalizer.many(text.sample))).split())

        cases = [Normalizer(case, "keep") for case in ("keep", "lower", "upper")]
        sentences = normalized(sentences, min(cases, key=strangers))
    for sentence in split(sentences):
        units = (sentence.replace(WORD_START, boundary) if result.unit == "char" else sentence).split()
        scores = lm.score_units(units)
        known = [unit in lm for unit in units]
        result.sentences += 1
        result.units += len(units)
        result.score += float(scores.sum())
        result.known_score += float(scores[[*known, True]].sum())
        result.unknown.update(unit for unit, found in zip(units, known, strict=True) if not found)
    return result


def neural_perplexity(folder: Path, text: LmText, tokenizer: Tokenizer) -> Perplexity:
    import torch  # An n-gram's perplexity is spared its start-up.

    from asrkit.lm.neural import load_neural_lm

    lm, result = load_neural_lm(folder, tokenizer.vocabulary.tokens), Perplexity("token")
    for rows in batched(encode(text.sentences, tokenizer), 5000):
        rows.sort(key=len)
        while rows:
            batch = [
                torch.tensor(rows.pop()) for _ in range(min(len(rows), _BATCH_TOKENS // len(rows[-1]) + 1))
            ]
            lengths = torch.tensor([len(row) for row in batch])
            with torch.inference_mode():
                scores = lm.log_probs(torch.nn.utils.rnn.pad_sequence(batch, batch_first=True), lengths)
            result.sentences += len(batch)
            result.units += int(lengths.sum())
            result.score += float(scores.double().sum())
    result.known_score = result.score
    return result


def _unit_of(lm: NgramLM) -> str:
    units = [unit for unit in lm.words[1:] if not unit.startswith("<")]
    if any(len(unit) > 1 and unit.startswith(WORD_START) for unit in units):
        return "token"
    return "char" if sum(len(unit) == 1 for unit in units) > 0.9 * len(units) else "word"


def _exp(x: float) -> float:
    return math.exp(x) if x < 709 else math.inf
