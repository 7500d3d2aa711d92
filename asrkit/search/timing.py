"""Word times and confidences for any search's hypothesis, from its best CTC alignment."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from asrkit.errors import UserError
from asrkit.lm.automaton import kernel
from asrkit.search.ctc_frames import Shortlist, as_frames, shortlist
from asrkit.search.result import Word
from asrkit.text.vocabulary import Vocabulary

_UNLISTED = -25.0  # The log-probability of a token that is not on its frame's shortlist.
_BAND = 512  # States followed around the best one, which keeps long recordings linear in time and memory.


def timed_words(
    tokens: Sequence[int], log_probs: Any, vocabulary: Vocabulary, frame_seconds: float
) -> list[Word]:
    """The words that `tokens` spell, placed in the CTC output [T, V]."""
    frames = shortlist(as_frames(log_probs, len(vocabulary)), most=32, margin=20.0)
    return align_words(tokens, frames, vocabulary, frame_seconds)


def align_words(
    tokens: Sequence[int], frames: Shortlist, vocabulary: Vocabulary, frame_seconds: float
) -> list[Word]:
    labels = np.full(2 * len(tokens) + 1, vocabulary.blank)  # Token i is state 2i + 1, between blanks.
    labels[1::2] = tokens
    if labels.min() < 0 or labels.max() >= len(vocabulary):
        raise UserError(f"a token is outside the vocabulary of {len(vocabulary)}")
    spans, length = vocabulary.words(tokens), len(frames.starts) - 1
    if not spans:
        return []
    if len(tokens) > length:  # An attention decoder can say more than CTC has frames for.
        step = length * frame_seconds / len(spans)
        return [Word(word, i * step, (i + 1) * step, 0.0) for i, (word, _, _) in enumerate(spans)]

    path, scores = np.empty(length, np.int64), np.empty(length)
    moves = np.empty((length, min(_BAND, len(labels))), np.int8)
    _viterbi(*frames, labels, np.full(len(vocabulary), _UNLISTED), np.empty(len(labels)), moves, path, scores)
    words, firsts, lasts = zip(*spans, strict=True)
    starts = np.searchsorted(path, 2 * np.array(firsts) + 1)
    ends = np.searchsorted(path, 2 * np.array(lasts) + 1, side="right")
    # A word is as sure as its least sure frame. The gaps on both sides count: a lost letter lies there.
    inside, gaps = np.minimum.reduceat(np.r_[scores, 0], np.c_[starts, ends].ravel()).reshape(-1, 2).T
    confidences = np.exp(inside)
    times = np.round(np.c_[starts, ends] * frame_seconds, 6).tolist()
    return [
        Word(word, *time, sure) for word, time, sure in zip(words, times, confidences.tolist(), strict=True)
    ]


@kernel
def _viterbi(
    starts: np.ndarray,
    choices: np.ndarray,
    labels: np.ndarray,
    emitted: np.ndarray,
    best: np.ndarray,
    moves: np.ndarray,
    path: np.ndarray,
    scores: np.ndarray,
) -> None:
    """Write each frame's state into `path` and its log-probability into `scores`. Needs a frame a token.

    A doubled token may skip its blank at a price, so that a path exists whatever the hypothesis.
    """
    length, band = moves.shape
    for s in range(len(labels)):
        best[s] = -np.inf if s else 0.0
    low = leader = 0
    for t in range(length):
        for at in range(starts[t], starts[t + 1]):
            emitted[choices[at].token] = math.log(choices[at].p)
        needed = len(labels) - 2 * (length - t)  # Lower states can no longer reach the end.
        before = low
        path[t] = low = min(max(low, leader - band // 2, needed), len(labels) - band)
        top = -np.inf
        for s in range(low + band - 1, low - 1, -1):
            score, move = best[s], 0
            if s > before and best[s - 1] > score:
                score, move = best[s - 1], 1
            if s & 1 and s > before + 1:
                skip = best[s - 2] + (2 * _UNLISTED if labels[s] == labels[s - 2] else 0.0)
                if skip > score:
                    score, move = skip, 2
            best[s], moves[t, s - low] = score + emitted[labels[s]], move
            if best[s] > top:
                top, leader = best[s], s
        for at in range(starts[t], starts[t + 1]):
            emitted[choices[at].token] = _UNLISTED
    state = len(labels) - (1 if best[-1] > best[-2] else 2)
    for t in range(length - 1, -1, -1):
        place = min(max(state - path[t], 0), band - 1)
        path[t], scores[t] = state, _UNLISTED
        for at in range(starts[t], starts[t + 1]):
            if choices[at].token == labels[state]:
                scores[t] = math.log(choices[at].p)
        state = max(state - moves[t, place], 0)
