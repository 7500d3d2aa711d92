"""Greedy CTC decoding: the likeliest token of each frame."""

from functools import partial
from typing import Any

import numpy as np

from asrkit.search.ctc_frames import as_frames, shortlist
from asrkit.search.result import Hypothesis
from asrkit.search.timing import align_words
from asrkit.text.vocabulary import Vocabulary


def greedy_search(log_probs: Any, vocabulary: Vocabulary, frame_seconds: float) -> Hypothesis:
    """The best path through [T, V]. Its score is that one path's log-probability."""
    frames = shortlist(
        as_frames(log_probs, len(vocabulary)), most=8, margin=8.0
    )  # The others serve confidences.
    best = frames.choices[frames.starts[:-1]]
    path = best["token"]
    tokens = path[(path != vocabulary.blank) & (np.diff(path, prepend=-1) != 0)].tolist()
    score = float(np.log(best["p"]).sum())
    words = partial(align_words, tokens, frames, vocabulary, frame_seconds)
    return Hypothesis(vocabulary.text(tokens), tokens, score, {"ctc": score}, words)
