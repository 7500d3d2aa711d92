"""The lattice's sweep in Numba."""

import math

import numpy as np
import torch
from numba import njit
from torch import Tensor


def sweep(blanks: Tensor, labels: Tensor) -> Tensor:
    return torch.from_numpy(_sweep(blanks.contiguous().numpy(), labels.contiguous().numpy()))


@njit(cache=True, nogil=True)
def _sweep(blanks: np.ndarray, labels: np.ndarray) -> np.ndarray:
    reached = np.empty((len(blanks), labels.shape[1], blanks.shape[2]))
    for row in range(reached.shape[0]):
        for t in range(reached.shape[1]):
            for u in range(reached.shape[2]):
                waited = reached[row, t - 1, u] + blanks[row, t - 1, u] if t else -np.inf if u else 0.0
                wrote = reached[row, t, u - 1] + labels[row, t, u - 1] if u else -np.inf
                # Outside a band both are -inf, and in a trained model one mostly dwarfs the other.
                if waited == -np.inf or wrote - waited > 40:
                    reached[row, t, u] = wrote
                elif waited - wrote > 40:
                    reached[row, t, u] = waited
                else:
                    reached[row, t, u] = waited + math.log(1 + math.exp(wrote - waited))
    return reached
