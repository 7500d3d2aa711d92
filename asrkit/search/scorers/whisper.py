"""Whisper's decoder as a scorer: the attention scorer, once it has read the prompt."""

from typing import Any

import torch
from torch import Tensor

from asrkit.search.scorers.neural import AttentionScorer


class WhisperScorer(AttentionScorer):
    head: Any

    def start(self, batch: int, beam: int) -> None:
        prompts = self.head.prompts(self.memories).repeat_interleave(beam, 0)
        self.prompted = prompts.shape[1] - 1
        super().start(batch, beam)
        self.last.copy_(prompts[:, 0])
        for tokens in prompts.T[1:]:
            super().predict()
            self.advance(torch.arange(len(tokens), device=self.device), tokens)
        # The end is the search's to forbid, since audio with no frames must have it.
        first = [column for column in self.head.special["never_first"] if column]
        self.not_yet: Tensor | None = prompts.new_tensor(first)

    def reserve(self, steps: int) -> None:
        super().reserve(steps + self.prompted)

    def predict(self) -> None:
        super().predict()
        if self.not_yet is not None:
            self.log_probs.index_fill_(1, self.not_yet, -torch.inf)
            self.not_yet = None
