"""Slow references that are plainly right, for tests to compare the fast code with."""

import itertools

import numpy as np

# Columns (blank, a, b). p("ab") = 0.4668, which is a loss of 0.7619, and p("aa") = 0.0620.
WORKED_EXAMPLE = np.array([[0.1, 0.7, 0.2], [0.6, 0.2, 0.2], [0.2, 0.2, 0.6], [0.5, 0.1, 0.4]])


def ctc_enumerate(log_probs, blank=0):
    """Every label sequence that [T, V] can spell, as {tuple: log probability}, from all V**T paths."""
    log_probs = np.asarray(log_probs, dtype=np.float64)
    frames, columns = log_probs.shape
    totals = {}
    for path in itertools.product(range(columns), repeat=frames):
        labels = tuple(column for column, _ in itertools.groupby(path) if column != blank)
        score = sum(log_probs[frame, column] for frame, column in enumerate(path))
        totals[labels] = float(np.logaddexp(totals.get(labels, -np.inf), score))
    return totals


def ctc_prefix_score(totals, prefix):
    """The log probability that the output starts with `prefix`, given what ctc_enumerate returned."""
    scores = [score for labels, score in totals.items() if labels[: len(prefix)] == tuple(prefix)]
    return float(np.logaddexp.reduce([-np.inf, *scores]))
