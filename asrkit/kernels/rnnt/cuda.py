"""The lattice's sweep in Triton. It has run in Triton's interpreter, but not yet on a GPU."""

# mypy: disable-error-code="no-untyped-def"

import torch
import triton
import triton.language as tl
from torch import Tensor

from asrkit.kernels.ctc.cuda import _log_add


def sweep(blanks: Tensor, labels: Tensor) -> Tensor:
    rows, frames, nodes = blanks.shape
    reached = blanks.new_empty(rows, frames + 1, nodes, dtype=torch.float64)
    slots = max(triton.next_power_of_2(nodes), 32)
    with torch.cuda.device_of(blanks):
        arcs = blanks.contiguous(), labels.contiguous()
        _sweep[rows,](*arcs, reached, frames, nodes, slots, num_warps=min(slots // 32, 16))
    return reached


@triton.jit(do_not_specialize=["frames", "nodes"])
def _sweep(blanks, labels, reached, frames, nodes, SLOTS: tl.constexpr):
    """A program a lattice. Nodes of one t + u depend only on the diagonal before, and go at once."""
    row = tl.program_id(0).to(tl.int64)
    blanks += row * frames * nodes
    labels += row * (frames + 1) * (nodes - 1)
    reached += row * (frames + 1) * nodes
    u = tl.arange(0, SLOTS)
    here = tl.where(u == 0, 0.0, tl.full((SLOTS,), float("-inf"), tl.float64))
    tl.store(reached + u, here, u == 0)
    for diagonal in range(1, frames + nodes):
        t = diagonal - u
        inside = (u < nodes) & (t >= 0) & (t <= frames)
        blank = tl.load(blanks + (t - 1) * nodes + u, inside & (t > 0), float("-inf"))
        label = tl.load(labels + t * (nodes - 1) + u - 1, inside & (u > 0), float("-inf"))
        below = tl.gather(here, tl.maximum(u - 1, 0), 0)
        here = _log_add(here + blank.to(tl.float64), below + label.to(tl.float64))
        tl.store(reached + t * nodes + u, here, inside)
