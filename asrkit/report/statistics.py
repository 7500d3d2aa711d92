"""How far an error rate can be trusted, and whether two differ."""

from collections.abc import Sequence

import numpy as np

DRAWS = 2000
FEWEST_SPEAKERS = 10
_CELLS = 1_000_000  # Drawn at once.
_LEAST_P = 1e-9  # Rounding errors drown anything smaller.


def blocks(speakers: Sequence[str | None]) -> tuple[np.ndarray, str]:
    """The block of each utterance, and what a block is. One speaker's errors are not independent."""
    if len(set(filter(None, speakers))) < FEWEST_SPEAKERS:
        return np.arange(len(speakers)), "utterance"
    numbers: dict[str | int, int] = {}
    found = [numbers.setdefault(speaker or at, len(numbers)) for at, speaker in enumerate(speakers)]
    return np.array(found), "speaker"


def interval(errors: np.ndarray, lengths: np.ndarray) -> tuple[float, float] | None:
    """The 95 % percentile bootstrap interval of sum(errors) / sum(lengths), from each block's counts."""
    if len(errors) < 2:
        return None
    # Equal blocks are interchangeable, so a resample is one multinomial draw over the distinct ones.
    kinds, counts = np.unique(errors + 1j * lengths, return_counts=True)
    pairs, rng, rates = np.column_stack([kinds.real, kinds.imag]), np.random.default_rng(0), []
    step = max(1, _CELLS // len(kinds))
    for done in range(0, DRAWS, step):
        sums = rng.multinomial(len(errors), counts / len(errors), min(step, DRAWS - done)) @ pairs
        rates.append(sums[:, 0] / np.maximum(sums[:, 1], 1))
    low, high = np.quantile(np.concatenate(rates), [0.025, 0.975])
    return float(low), float(high)


def p_value(differences: np.ndarray) -> float:
    """The two-sided paired permutation test, exactly, from each block's difference in errors.

    If two systems are alike, each difference is as likely to have the other sign. The positive ones are
    then a random subset, whose sum has the generating function prod((1 + z^|d|) / 2).
    """
    sizes, counts = np.unique(np.abs(differences[differences != 0]).astype(np.int64), return_counts=True)
    total = int(sizes @ counts)
    points = 2 << total.bit_length()
    angles = np.pi / points * np.arange(points // 2 + 1)
    spectrum = np.ones(len(angles))
    for size, count in zip(sizes, counts, strict=True):
        alive = np.flatnonzero(np.abs(spectrum) > 1e-30)
        spectrum[alive] *= np.cos(size * angles[alive]) ** count
    chances = np.fft.irfft(spectrum * np.exp(-1j * total * angles), points)
    smaller = (total - abs(int(differences.sum()))) // 2
    return float(np.clip(2 * chances[: smaller + 1].sum(), _LEAST_P, 1))
