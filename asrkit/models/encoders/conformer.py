"""The Conformer encoder, and the Transformer, which is the same stack with plainer blocks."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asrkit.errors import UserError
from asrkit.models.encoders.subsampling import Subsampling
from asrkit.models.layers import (
    Cache,
    Dropout,
    FeedForward,
    Rotation,
    SelfAttention,
    head_size,
    rotation,
    valid_frames,
    with_history,
)


class Convolution(nn.Module):
    def __init__(self, dim: int, kernel: int, causal: bool) -> None:
        super().__init__()
        if kernel % 2 == 0:
            raise UserError(f"the encoder's kernel must be odd, not {kernel}")
        self.padding = (kernel - 1, 0) if causal else (kernel // 2, kernel // 2)
        self.norm = nn.LayerNorm(dim)
        self.gate = nn.Linear(dim, 2 * dim)
        self.depthwise = nn.Conv2d(dim, dim, (1, kernel), groups=dim)
        self.out = nn.Sequential(nn.LayerNorm(dim), nn.SiLU(), nn.Linear(dim, dim))

    def forward(self, x: Tensor, valid: Tensor, cache: Cache | None = None) -> Tensor:
        x = F.glu(self.gate(self.norm(x))) * valid[..., None]
        x = F.pad(x, (0, 0, *self.padding)) if cache is None else with_history(x, cache, "convolution", 1)
        # Seen as a channels-last image one row high, x needs no transposing copy.
        return self.out(self.depthwise(x[:, None].permute(0, 3, 1, 2)).permute(0, 2, 3, 1).squeeze(1))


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
    def __init__(
        self, front: Subsampling, blocks: list[nn.Module], norm: nn.Module, heads: int, layer_drop: float
    ) -> None:
        super().__init__()
        self.front, self.blocks, self.norm = front, nn.ModuleList(blocks), norm
        self.output_dim, self.stride = front.out.out_features, front.stride
        self.head_size, self.layer_drop = head_size(self.output_dim, heads), layer_drop

    def output_lengths(self, lengths: Tensor) -> Tensor:
        return lengths // self.stride

    def forward(self, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """[B, T, F], [B] -> [B, T // stride, dim], [B]."""
        x, lengths = self.front(x), self.output_lengths(lengths)
        # An empty utterance keeps one key, so that its softmax stays finite.
        valid = valid_frames(lengths.clamp(min=1), x.shape[1])
        by = rotation(torch.arange(x.shape[1], device=x.device), self.head_size)
        for block in self.blocks:
            y = block(x, by, valid[:, None, None], valid, None)
            if self.training and self.layer_drop:
                # Dropped per utterance: every weight gets a gradient, which ranks need to stay in step.
                y = torch.where(torch.rand(len(x), 1, 1, device=x.device) < self.layer_drop, x, y)
            x = y
        return self.norm(x), lengths


class Conformer(_Stack):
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
        causal_convolution: bool = False,
    ) -> None:
        front = Subsampling(input_dim, dim, channels, stride, (3, 3))
        blocks: list[nn.Module] = [
            ConformerBlock(dim, heads, ff, dropout, kernel, causal_convolution) for _ in range(layers)
        ]
        super().__init__(front, blocks, nn.Identity(), heads, layer_drop)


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
    ) -> None:
        front = Subsampling(input_dim, dim, channels, stride, (3, 3))
        blocks: list[nn.Module] = [TransformerBlock(dim, heads, ff, dropout) for _ in range(layers)]
        super().__init__(front, blocks, nn.LayerNorm(dim), heads, layer_drop)
