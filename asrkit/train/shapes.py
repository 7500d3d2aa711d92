"""The shapes that a run's batches take, known before its first step."""

from collections import Counter
from collections.abc import Mapping
from itertools import combinations
from typing import Any, NamedTuple

import torch
from torch import Tensor

from asrkit.data.examples import padded_width

Batch = Mapping[str, Any]

# A batch's padded tensors, and their lengths. The others have a fixed size for each row.
_LENGTHS = {"audio": "lengths", "targets": "target_lengths"}
_MERGED_PADDING = 0.03  # The share of a run's work that may be spent on having fewer shapes.
_MERGED_GROWTH = 1.05  # No merged shape needs much more memory than the largest batch does.


class Shape(NamedTuple):
    rows: int
    audio: int  # Samples; 0 for a language model.
    targets: int

    @classmethod
    def of(cls, batch: Batch) -> "Shape":
        """Without its padding. This reads values, so it is for a batch that is still on the host."""
        widths = (int(batch[lengths].max()) if lengths in batch else 0 for lengths in _LENGTHS.values())
        return cls(len(batch["targets"]), *widths)

    @property
    def area(self) -> int:
        return self.rows * (self.audio + self.targets)

    def holds(self, other: "Shape") -> bool:
        return self.rows >= other.rows and self.audio >= other.audio and self.targets >= other.targets

    def sizes(self, batch: Batch) -> dict[str, tuple[int, ...]]:
        """The size that each of a batch's tensors has in this shape."""
        return {
            name: (self.rows, getattr(self, name), *value.shape[2:])
            if name in _LENGTHS
            else (self.rows, *value.shape[1:])
            for name, value in batch.items()
            if isinstance(value, Tensor)
        }


def pour(batch: Batch, into: Mapping[str, Tensor]) -> None:
    """Copy a batch into tensors of another shape. Spare rows are all zeros, and so have no length."""
    for name, target in into.items():
        both = tuple(map(slice, map(min, batch[name].shape, target.shape)))
        target.zero_()[both].copy_(batch[name][both], non_blocking=True)


def filled(shape: Shape, example: Batch, device: torch.device) -> dict[str, Tensor]:
    """As the loader pads it, with every row at full length: silence, and one label over and over."""
    sizes = Shape(shape.rows, padded_width(shape.audio), padded_width(shape.targets)).sizes(example)
    batch = {
        name: torch.zeros(size, dtype=example[name].dtype, device=device) for name, size in sizes.items()
    }
    batch["targets"].fill_(1)
    for name, lengths in _LENGTHS.items():
        if name in batch:
            batch[lengths].fill_(getattr(shape, name))
    return batch


def hungriest(shapes: Mapping[Shape, float]) -> set[Shape]:
    """One of these needs the most memory: for its rows, its audio, its labels or its attention."""
    costs = [(s.rows, s.area, s.rows * s.targets, s.area * (s.audio + s.targets)) for s in shapes]
    return {max(zip(column, shapes, strict=True))[1] for column in zip(*costs, strict=True)}


def merged(shapes: Mapping[Shape, float]) -> list[Shape]:
    """Fewer shapes that hold all of these, each of which comes with how often it occurs."""
    left: Any = Counter(shapes)
    allowance = _MERGED_PADDING * sum(shape.area * count for shape, count in left.items())
    largest = _MERGED_GROWTH * max(shape.area for shape in left)
    while True:
        offers = [
            ((both.area - a.area) * left[a] + (both.area - b.area) * left[b], a, b, both)
            for a, b in combinations(left, 2)
            if (both := Shape(*map(max, a, b))).area <= largest
        ]
        if not offers or min(offers)[0] > allowance:
            return list(left)
        cost, a, b, both = min(offers)
        allowance -= cost
        count = left.pop(a) + left.pop(b)
        left[both] += count
