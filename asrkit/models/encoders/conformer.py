"""The Conformer encoder, and the Transformer, which is the same stack with plainer blocks."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asrkit.models.encoders.subsampling import Subsampling
from asrkit.models.layers import (
    Cache,
    Depthwise,
    Dropout,
    FeedForward,
    Rotation,
    SelfAttention,
    Tap,
    head_size,
    rotation,
    tapped,
    valid_frames,
)


class Convolution(nn.Module):
    def __init__(self, dim: int, kernel: int, causal: bool) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(dim)
        self.gate = nn.Linear(dim, 2 * dim)
        self.depthwise = Depthwise(dim, kernel, causal)
        self.out = nn.Sequential(nn.LayerNorm(dim), nn.SiLU(), nn.Linear(dim, dim))

    def forward(self, x: Tensor, valid: Tensor, cache: Cache | None = None) -> Tensor:
        return self.out(self.depthwise(F.glu(self.gate(self.norm(x))), valid, cache))


class TransformerBlock(nn.Module):
    def __init__(self, dim: int, heads: int, ff: int, dropout: float) -> None:
        super().__init__()
        self.attention = SelfAttention(dim, heads)
        self.feed = FeedForward(dim, ff)
        self.drop = Dropout(dropout)

    def forward(self, x: Tensor, by: Rotation, mask: Tensor, valid: Tensor, cache: Cache | None) -> Tensor:
        x = x + self.drop(self.attention(x, by, mask, cache))
        return x + self.drop(self.feed(x))


class ConformerBlock(TransformerBlock):
    def __init__(self, dim: int, heads: int, ff: int, dropout: float, kernel: int, causal: bool) -> None:
        super().__init__(dim, heads, ff, dropout)
        self.first_feed = FeedForward(dim, ff)
        self.convolution = Convolution(dim, kernel, causal)
        self.norm = nn.LayerNorm(dim)

    def forward(self, x: Tensor, by: Rotation, mask: Tensor, valid: Tensor, cache: Cache | None) -> Tensor:
        x = x.add(self.drop(self.first_feed(x)), alpha=0.5)
        x = x + self.drop(self.attention(x, by, mask, cache))
        x = x + self.drop(self.convolution(x, valid, cache))
        return self.norm(x.add(self.drop(self.feed(x)), alpha=0.5))


class _Stack(nn.Module):
    """A frame attends to those within `reach` of it, or at 0 to all."""

    def __init__(
        self,
        front: Subsampling,
        blocks: list[nn.Module],
        norm: nn.Module,
        heads: int,
        layer_drop: float,
        reach: int,
    ) -> None:
        super().__init__()
        self.front, self.blocks, self.norm = front, nn.ModuleList(blocks), norm
        self.output_dim, self.stride = front.out.out_features, front.stride
        self.head_size, self.layer_drop, self.reach = head_size(self.output_dim, heads), layer_drop, reach

    def output_lengths(self, lengths: Tensor) -> Tensor:
        return lengths // self.stride

    def forward(self, x: Tensor, lengths: Tensor, tap: Tap | None = None) -> tuple[Tensor, Tensor]:
        """[B, T, F], [B] -> [B, T // stride, dim], [B]."""
        x, lengths = self.front(x), self.output_lengths(lengths)
        # An empty utterance keeps one key, so that its softmax stays finite.
        valid = valid_frames(lengths.clamp(min=1), x.shape[1])
        frames = torch.arange(x.shape[1], device=x.device)
        by, mask = rotation(frames, self.head_size), valid[:, None, None]
        if self.reach:
            distance = (frames[:, None] - frames).abs()
            mask = mask & (distance <= self.reach) | (distance == 0)
        for done, block in enumerate(self.blocks, 1):
            y = block(x, by, mask, valid, None)
            if self.training and self.layer_drop:
                # Dropped per utterance: every weight gets a gradient, which ranks need to stay in step.
                y = torch.where(torch.rand(len(x), 1, 1, device=x.device) < self.layer_drop, x, y)
            x = tapped(y, self.norm, tap) if tap and done == (len(self.blocks) + 1) // 2 else y
        return self.norm(x), lengths


class Conformer(_Stack):
    block: Callable[..., nn.Module] = ConformerBlock

    def __init__(
        self,
        input_dim: int,
        dim: int = 256,
        layers: int = 12,
        heads: int = 4,
        ff: int = 1024,
        kernel: int = 15,
        channels: int = 64,
        stride: int = 4,
        dropout: float = 0.1,
        layer_drop: float = 0.0,
        reach: int = 0,
        causal_convolution: bool = False,
    ) -> None:
        front = Subsampling(input_dim, dim, channels, stride, (3, 3))
        blocks: list[nn.Module] = [
            self.block(dim, heads, ff, dropout, kernel, causal_convolution) for _ in range(layers)
        ]
        super().__init__(front, blocks, nn.Identity(), heads, layer_drop, reach)


class Transformer(_Stack):
    def __init__(
        self,
        input_dim: int,
        dim: int = 256,
        layers: int = 12,
        heads: int = 4,
        ff: int = 1024,
        channels: int = 64,
        stride: int = 4,
        dropout: float = 0.1,
        layer_drop: float = 0.0,
        reach: int = 0,
    ) -> None:
        front = Subsampling(input_dim, dim, channels, stride, (3, 3))
        blocks: list[nn.Module] = [TransformerBlock(dim, heads, ff, dropout) for _ in range(layers)]
        super().__init__(front, blocks, nn.LayerNorm(dim), heads, layer_drop, reach)
