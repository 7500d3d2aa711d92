"""Front ends for input that is a sequence of vectors already: a line's columns, or features."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from asrkit.data.media import STEPS_A_SECOND, USUAL_HEIGHT, Form
from asrkit.errors import UserError

MOST_FEATURES = 100_000


class TextLine(nn.Module):
    """In training it bends and slants the writing, and changes its weight, by an amount of `warp`."""

    hop = 1

    def __init__(self, height: int = USUAL_HEIGHT, warp: float = 1.0) -> None:
        super().__init__()
        if height not in range(24, 129, 8) or not 0 <= warp <= 3:
            raise UserError("the image front end takes a height of 24, 32, 40 ... 128, and a warp of 0 to 3")
        self.sample_rate, self.output_dim, self.warp = STEPS_A_SECOND * height // USUAL_HEIGHT, height, warp
        self.form = Form("image", self.sample_rate, (height,))

    def output_lengths(self, columns: Tensor) -> Tensor:
        return columns

    def fit(self, lines: Iterable[Tensor]) -> None:
        """Ink has one scale in every corpus."""

    def _warped(self, ink: Tensor) -> Tensor:
        """[B, T, H] -> [B, T, H]. Distances are in half heights."""
        rows, width, height = ink.shape
        slant, scale, shift, weight = self.warp * (torch.rand(4, rows, 1, 1, device=ink.device) * 2 - 1)
        knots = torch.randn(rows, 2, 4 * width // height + 2, 4, device=ink.device)
        bend = F.interpolate(knots, (width, height), mode="bilinear", align_corners=True) * (
            0.035 * self.warp
        )
        across = torch.linspace(-1, 1, height, device=ink.device)
        along = torch.linspace(-1, 1, width, device=ink.device)[:, None]
        grid = (
            across * (1 + 0.06 * (scale + self.warp)) + 0.06 * shift + bend[:, 0],
            along + (0.2 * slant * across + bend[:, 1]) * (height / width),
        )
        ink = F.grid_sample(ink[:, None], torch.stack(grid, 3), align_corners=True)[:, 0]
        # Moving the grey at a stroke's edge makes it bolder or thinner.
        gain = (0.8 * weight).exp()
        return ink * gain / (1 + ink * (gain - 1))

    def forward(self, ink: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """[B, T, height] from 0 to 1, [B] -> [B, T, height], [B]."""
        return 3 * (self._warped(ink) if self.training and self.warp else ink), lengths


class Features(nn.Module):
    """Normalises `size` features and maps them to `dim`. Each frame is given `repeat` times."""

    mean: Tensor
    std: Tensor
    sample_rate = STEPS_A_SECOND

    def __init__(self, size: int, dim: int = 64, repeat: int = 1) -> None:
        super().__init__()
        if not 1 <= size <= MOST_FEATURES or repeat not in range(1, 17):
            raise UserError(f"the front end takes 1 to {MOST_FEATURES:,} features, and a repeat of 1 to 16")
        self.output_dim, self.repeat, self.hop = dim, repeat, 1 / repeat
        self.form = Form("features", self.sample_rate, (size,))
        self.project = nn.Linear(size, dim)
        nn.init.normal_(self.project.weight, std=size**-0.5)
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("std", torch.ones(size))

    def output_lengths(self, frames: Tensor) -> Tensor:
        return frames * self.repeat

    def fit(self, sequences: Iterable[Tensor]) -> None:
        """Take the normalising statistics from a sample of the training data."""
        std, mean = torch.std_mean(torch.cat(list(sequences)), 0, correction=0)
        self.mean.copy_(mean)
        self.std.copy_(std.where(std > 1e-6 * mean.abs(), 1.0))  # One that never varies is not blown up.

    def forward(self, frames: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """[B, T, size], [B] -> [B, T * repeat, dim], [B]."""
        projected = self.project((frames - self.mean) / self.std)
        return projected.repeat_interleave(self.repeat, 1), self.output_lengths(lengths)
