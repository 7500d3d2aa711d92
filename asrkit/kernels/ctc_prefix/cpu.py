"""The prefix recurrence in Numba."""

import math

import numpy as np
import torch
from numba import njit
from torch import Tensor


@njit(cache=True, nogil=True, inline="always")
def _add(a: float, b: float) -> float:
    high, low = max(a, b), min(a, b)
    # Beyond this gap the smaller term is lost in float32. The test also fails where both are -inf.
    return high + math.log(1.0 + math.exp(low - high)) if low - high > -20.0 else high


@njit(cache=True, nogil=True)
def _extend(
    entries: np.ndarray, labels: np.ndarray, blanks: np.ndarray, lengths: np.ndarray, states: np.ndarray
) -> None:
    for row in range(len(entries)):
        in_label = in_any = -math.inf
        for t in range(min(lengths[row], entries.shape[1])):
            in_blank = in_any + blanks[row, t]
            in_label = _add(in_label, np.float64(entries[row, t])) + labels[row, t]
            in_any = _add(in_label, in_blank)
            states[row, 0, t + 1] = in_any
            states[row, 1, t + 1] = in_blank


def extend(entries: Tensor, labels: Tensor, blanks: Tensor, lengths: Tensor) -> Tensor:
    states = torch.full((len(entries), 2, entries.shape[1] + 1), -torch.inf, dtype=torch.float32)
    _extend(*(x.contiguous().numpy() for x in (entries, labels, blanks, lengths, states)))
    return states
