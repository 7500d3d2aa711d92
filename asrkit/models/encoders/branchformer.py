"""The E-Branchformer encoder: attention and a gated convolution side by side, then merged."""

import torch
from torch import Tensor, nn

from asrkit.models.encoders.conformer import Conformer, TransformerBlock
from asrkit.models.layers import Cache, Depthwise, FeedForward, Rotation


class BranchformerBlock(TransformerBlock):
    def __init__(self, dim: int, heads: int, ff: int, dropout: float, kernel: int, causal: bool) -> None:
        super().__init__(dim, heads, ff, dropout)
        half = ff // 2
        self.first_feed = FeedForward(dim, ff)
        self.widen = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 2 * half), nn.GELU())
        self.gate_norm, self.gate = nn.LayerNorm(half), Depthwise(half, kernel, causal, "gate")
        self.narrow = nn.Linear(half, dim)
        self.blend, self.merge = Depthwise(2 * dim, kernel, causal, "blend"), nn.Linear(2 * dim, dim)
        self.norm = nn.LayerNorm(dim)
        # The gate starts open.
        nn.init.zeros_(self.gate.weight)
        nn.init.ones_(self.gate.get_parameter("bias"))

    def forward(self, x: Tensor, by: Rotation, mask: Tensor, valid: Tensor, cache: Cache | None) -> Tensor:
        x = x.add(self.drop(self.first_feed(x)), alpha=0.5)
        content, control = self.widen(x).chunk(2, 2)
        local = self.narrow(content * self.gate(self.gate_norm(control), valid, cache))
        both = torch.cat([self.attention(x, by, mask, cache), local], 2)
        x = x + self.drop(self.merge(both + self.blend(both, valid, cache)))
        return self.norm(x.add(self.drop(self.feed(x)), alpha=0.5))


class Branchformer(Conformer):
    block = BranchformerBlock
