"""The attention decoder and the neural LM as scorers: both predict every next token at once."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from asrkit.lm.neural import NeuralLm
from asrkit.models.heads.attention import AttentionHead

# Cache slots come in multiples of this many labels, which keeps masks aligned for the GPU's attention.
FIRST_CAPACITY = 32


class Predictor:
    """A scorer that reads its hypotheses' last tokens in `predict`, which is called once before each step."""

    log_probs: Tensor

    def __init__(self, weight: float, device: torch.device, lm: NeuralLm | None) -> None:
        self.weight, self.device, self.lm = weight, device, lm

    def start(self, batch: int, beam: int) -> None:
        self.last = torch.zeros(batch * beam, dtype=torch.int64, device=self.device)
        if self.lm is not None:
            self.lm_memory = self.lm.empty_memory(batch * beam)

    def predict(self) -> None:
        """Set `log_probs` [N, V], where column 0 is the end."""
        raise NotImplementedError

    def score(self, candidates: Tensor) -> Tensor:
        return self.log_probs.gather(1, candidates) * self.weight

    def final(self) -> Tensor:
        return self.log_probs[:, 0] * self.weight

    def advance(self, parents: Tensor, tokens: Tensor) -> None:
        del self.log_probs
        self.last.copy_(tokens)
        if self.lm is not None:
            self.lm_memory.copy_(self.lm_memory[parents])

    def keep(self, rows: Tensor) -> None:
        self.last = self.last[rows]
        if self.lm is not None:
            self.lm_memory = self.lm_memory[rows]

    def headroom(self, labels: int) -> float:
        return 0.0


class NeuralLmScorer(Predictor):
    lm: NeuralLm

    def __init__(self, lm: NeuralLm, weight: float) -> None:
        super().__init__(weight, lm.embedding.weight.device, lm)

    def predict(self) -> None:
        self.log_probs = self.lm.output(self.lm.step(self.last, self.lm_memory)).float().log_softmax(1)


class AttentionScorer(Predictor):
    """Keys and values stay in the slot where they were written, one slot for each step and place in the beam.

    A hypothesis is a mask over its utterance's slots, so reordering the beam moves masks and never the
    cache, and one pass over the cache serves the whole beam, as one pass over the encoder's output does.
    """

    def __init__(self, head: AttentionHead, encoded: Tensor, lengths: Tensor, weight: float = 1.0) -> None:
        super().__init__(weight, encoded.device, head.lm)
        self.head = head
        self.memories = [
            (k.contiguous(), v.contiguous(), mask) for k, v, mask in head.remember(encoded, lengths)
        ]

    def start(self, batch: int, beam: int) -> None:
        super().start(batch, beam)
        keys = self.memories[0][0]
        self.beam, slots = beam, FIRST_CAPACITY * beam
        self.position = self.last.new_zeros(1)
        # For each block, keys and values [B, H, slots, size].
        self.cache = [keys.new_zeros(2, batch, keys.shape[1], slots, keys.shape[3]) for _ in self.memories]
        self.ancestors = keys.new_full((batch * beam, slots), -torch.inf)
        self.reserve(1)

    def reserve(self, steps: int) -> None:
        """Let `predict` use the slots of this many steps."""
        self.visible = steps * self.beam
        while (slots := self.ancestors.shape[1]) < self.visible:
            self.cache = [F.pad(cache, (0, 0, 0, slots)) for cache in self.cache]
            self.ancestors = F.pad(self.ancestors, (0, slots), value=-torch.inf)

    def predict(self) -> None:
        batch = len(self.last) // self.beam
        slots = self.position * self.beam + torch.arange(self.beam, device=self.device)
        self.ancestors.scatter_(1, slots.repeat(batch)[:, None], 0.0)
        mask = self.ancestors.view(batch, 1, self.beam, -1)[..., : self.visible]
        # The beam takes the place of the time axis: [B, beam, D], all at one position.
        x, by = self.head.embed(self.last.view(batch, self.beam), self.position)
        blocks: Any = self.head.blocks
        for block, cache, memory in zip(blocks, self.cache, self.memories, strict=True):
            queries, keys, values = block.attention.project(x, by)
            cache.index_copy_(3, slots, torch.stack([keys, values]))
            keys, values = cache[..., : self.visible, :]
            earlier = F.scaled_dot_product_attention(queries, keys, values, mask)
            x = x + block.attention.out(earlier.transpose(1, 2).flatten(2))
            x = x + block.cross(x, by, memory)
            x = x + block.feed(x)
        lm_state = None if self.lm is None else self.lm.step(self.last, self.lm_memory)
        self.log_probs = self.head.predict(x.flatten(0, 1), lm_state).float().log_softmax(1)

    def advance(self, parents: Tensor, tokens: Tensor) -> None:
        super().advance(parents, tokens)
        self.ancestors.copy_(self.ancestors.index_select(0, parents))
        self.position += 1

    def keep(self, rows: Tensor) -> None:
        super().keep(rows)
        utterances = rows[:: self.beam] // self.beam
        self.ancestors = self.ancestors[rows]
        self.cache = [cache.index_select(1, utterances) for cache in self.cache]
        self.memories = [(k[utterances], v[utterances], mask[utterances]) for k, v, mask in self.memories]
