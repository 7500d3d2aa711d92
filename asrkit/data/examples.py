"""Turning a step of the batch plan into tensors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from math import inf
from typing import Any

import numpy as np
import pyarrow.compute as pc
import torch
from torch import Tensor

from asrkit.data.audio import AudioError
from asrkit.data.augment import Augmenter
from asrkit.data.cache import AudioCache
from asrkit.data.corpus import Corpus
from asrkit.data.media import Form
from asrkit.data.plan import Step
from asrkit.text.normalize import Normalizer
from asrkit.text.tokenizers import Tokenizer

# The audio may run this much over its stated duration, which the batch was planned for.
_OVERRUN_FACTOR, _OVERRUN_SECONDS = 1.5, 1.0
_WORDIEST = 200  # Among so many of the longest transcripts is, nearly always, the one with the most labels.


def frames_needed(labels: Sequence[int]) -> int:
    """CTC needs a frame for each label, and a blank between equal neighbours."""
    return len(labels) + sum(a == b for a, b in pairwise(labels))


def padded_width(length: int) -> int:
    """Widths come from a short list, at most an eighth apart, because kernels are compiled for each shape."""
    unit = 1 << max(length.bit_length() - 4, 3)
    return -(-length // unit) * unit


def padded(rows: Sequence[Any], dtype: type) -> tuple[Tensor, Tensor]:
    """Rows of any length -> [B, width, ...] with zeros after each, and the lengths [B]."""
    lengths = [len(row) for row in rows]
    block: np.ndarray = np.zeros((len(rows), padded_width(max(lengths)), *np.shape(rows[0])[1:]), dtype)
    for target, row in zip(block, rows, strict=True):
        target[: len(row)] = row
    return torch.from_numpy(block), torch.tensor(lengths)


@dataclass
class SpeechExamples:
    """What an utterance becomes depends on the seed, the step and its slot, never on rank or worker."""

    corpus: Corpus
    audio: AudioCache | Form
    normalizer: Normalizer
    tokenizer: Tokenizer
    augmenter: Augmenter
    frames_for: Callable[[Tensor], Tensor] | None  # Samples to encoder frames; None if there is no CTC head.
    seed: int
    # Whisper's: the labels that precede a text in each language, and the most samples that it hears.
    prompts: Mapping[str | None, list[int]] = field(default_factory=dict)
    window: float = inf

    def __call__(self, step: Step, share: slice) -> dict[str, Any]:
        rate = self.augmenter.sample_rate
        # One speed for the step, so that its utterances stay alike in length.
        speed = self.augmenter.draw_speed(np.random.default_rng([self.seed, step.epoch, step.slots[0], 0]))
        utterances = [self.corpus[int(item)] for item in step.items[share]]
        texts = self.normalizer.many(utterance.text for utterance in utterances)
        rows, skipped = [], []
        for utterance, text, slot in zip(utterances, texts, step.slots[share], strict=True):
            rng = np.random.default_rng([self.seed, step.epoch, slot, 1])
            labels = self.prompts.get(utterance.language, []) + self.tokenizer.encode(text)
            try:
                samples = self.audio.read(utterance)
            except AudioError as error:
                skipped.append(str(error))
                continue
            too_long = len(samples) > (utterance.duration * _OVERRUN_FACTOR + _OVERRUN_SECONDS) * rate
            if too_long or len(samples) > self.window or not self._fits(labels, len(samples)):
                skipped.append(
                    f"{utterance.origin}: {utterance.audio} holds {len(samples) / rate:.2f} s, "
                    f"not the stated {utterance.duration:.2f} s"
                )
                continue
            if self._fits(labels, int(len(samples) / speed) - 1) and len(samples) / speed + 1 < self.window:
                samples = self.augmenter.change_speed(samples, speed)
            rows.append((self.augmenter.distort(samples, rng), labels, *self.augmenter.draw_masks(rng)))
        # A rank with nothing to do still runs a pass, of no weight, to stay in step with the others.
        nothing = self.audio.silence() if isinstance(self.audio, Form) else np.zeros(rate, np.float32)
        filler: Any = (nothing, [], *self.augmenter.draw_masks(np.random.default_rng(0)))
        waveforms, targets, times, bands = zip(*(rows or [filler]), strict=True)
        batch: dict[str, Any] = {"empty": not rows, "skipped": skipped}
        batch["audio"], batch["lengths"] = padded(waveforms, np.float32)
        batch["targets"], batch["target_lengths"] = padded(targets, np.int64)
        batch["time_masks"], batch["band_masks"] = (
            torch.from_numpy(np.stack(times)),
            torch.from_numpy(np.stack(bands)),
        )
        return batch

    def widths(self, items: np.ndarray) -> list[tuple[int, int]]:
        """The most samples and labels in a batch of these items, at each speed."""
        utterances = self.corpus.select(items)
        written = utterances.column("text")
        wordiest = written.take(np.argsort(pc.binary_length(written).to_numpy())[-_WORDIEST:])
        texts = self.normalizer.many(wordiest.to_pylist())
        labels = max(len(self.tokenizer.encode(text)) for text in texts)
        # Stated durations are rounded, and codecs add a little.
        samples = (float(utterances.durations.max()) + 0.03) * self.augmenter.sample_rate
        labels += max(map(len, self.prompts.values()), default=0)
        return [(int(min(samples / speed, self.window)), labels) for speed in self.augmenter.speeds]

    def _fits(self, labels: Sequence[int], samples: int) -> bool:
        return self.frames_for is None or frames_needed(labels) <= int(
            self.frames_for(torch.tensor([samples]))
        )
