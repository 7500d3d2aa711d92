"""The prefix recurrence in Triton: a program a hypothesis, and a parallel scan over its frames."""

# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 512


@triton.jit
def _add(a, b):
    high = tl.maximum(a, b)
    finite = tl.where(high == float("-inf"), 0.0, high)
    return high + tl.log(1.0 + tl.exp(tl.minimum(a, b) - finite))


@triton.jit
def _compose(
    label_1, leave_1, blank_1, new_label_1, new_blank_1, label_2, leave_2, blank_2, new_label_2, new_blank_2
):
    """Join two runs of frames. A run maps the probabilities of being in the label and in the blank to

    in_label * label + new_label, and in_label * leave + in_blank * blank + new_blank.
    """
    return (
        label_1 + label_2,
        _add(label_1 + leave_2, leave_1 + blank_2),
        blank_1 + blank_2,
        _add(new_label_1 + label_2, new_label_2),
        _add(_add(new_label_1 + leave_2, new_blank_1 + blank_2), new_blank_2),
    )


@triton.jit
def _extend(entries, labels, blanks, lengths, states, frames, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    length = tl.minimum(tl.load(lengths + row), frames)
    offsets = tl.arange(0, BLOCK)
    never = tl.full([BLOCK], float("-inf"), tl.float32)
    label_before, blank_before = tl.max(never, 0), tl.max(never, 0)
    for first in range(0, frames, BLOCK):
        t = first + offsets
        inside = t < length
        entry = tl.load(entries + row * frames + t, mask=inside, other=float("-inf"))
        label = tl.load(labels + row * frames + t, mask=inside, other=float("-inf"))
        blank = tl.load(blanks + row * frames + t, mask=inside, other=float("-inf"))
        label, leave, blank, new_label, new_blank = tl.associative_scan(
            (label, blank, blank, entry + label, never), 0, _compose
        )
        in_label = _add(label_before + label, new_label)
        in_blank = _add(_add(label_before + leave, blank_before + blank), new_blank)
        out = states + row * 2 * (frames + 1) + t + 1
        tl.store(out, _add(in_label, in_blank), mask=inside)
        tl.store(out + frames + 1, in_blank, mask=inside)
        label_before = tl.max(tl.where(offsets == BLOCK - 1, in_label, never), 0)
        blank_before = tl.max(tl.where(offsets == BLOCK - 1, in_blank, never), 0)


def extend(entries: Tensor, labels: Tensor, blanks: Tensor, lengths: Tensor, block: int = BLOCK) -> Tensor:
    rows, frames = entries.shape
    states = entries.new_full((rows, 2, frames + 1), -torch.inf)
    with torch.cuda.device_of(entries):
        _extend[(rows,)](*(x.contiguous() for x in (entries, labels, blanks, lengths)), states, frames, block)
    return states
