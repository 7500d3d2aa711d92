"""CTC decoding for any model's output, with an n-gram language model and hotwords."""

import math
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np

from asrkit.errors import UserError
from asrkit.lm.fusion import END, HOTWORD_WEIGHT, PARTS, STATE, Fusion, extend_all
from asrkit.lm.ngram import NgramLM
from asrkit.search.ctc_beam import LINK, PREFIX, RANK, SEARCH, advance, trace
from asrkit.search.ctc_frames import Shortlist, as_frames, shortlist
from asrkit.search.greedy import greedy_search
from asrkit.search.result import Hypothesis
from asrkit.search.timing import align_words
from asrkit.text.vocabulary import Vocabulary

# How far below the best, in natural logs, a frame's token and a prefix may lie, for each doubling of the beam.
TOKEN_MARGIN, BEAM_MARGIN = 1.4, 2.0
_ALTERNATIVES = 4


class CtcDecoder:
    """Prefix beam search over [frames, tokens] logits or log-probabilities, from NumPy or torch.

    A hypothesis scores ln p_ctc + alpha * ln p_lm + beta * units, plus its unknown words' cost and its
    hotwords' credit. `nbest` is the length of the list to keep and return; by default it is whatever
    survives pruning. A beam that can hold every label sequence prunes nothing. Threads may share a decoder.
    """

    def __init__(
        self,
        vocabulary: Sequence[str] | Vocabulary,
        blank: int = 0,
        beam: int = 32,
        lm: str | Path | NgramLM | None = None,
        alpha: float = 0.5,
        beta: float = 1.0,
        lm_unit: str = "auto",
        hotwords: Iterable[str] | None = (),
        hotword_weight: float = HOTWORD_WEIGHT,
        nbest: int | None = None,
        frame_seconds: float = 0.02,
    ) -> None:
        self.vocabulary = vocabulary if isinstance(vocabulary, Vocabulary) else Vocabulary(vocabulary, blank)
        self.beam = min(_positive("beam", beam), 1 << 40)
        self.nbest = None if nbest is None else _positive("nbest", nbest)
        if not isinstance(frame_seconds, Real) or not 0 < frame_seconds < math.inf:
            raise UserError(f"frame_seconds must be a positive number, not {frame_seconds!r}")
        self.frame_seconds = frame_seconds
        self.fusion = Fusion(self.vocabulary, lm, alpha, beta, lm_unit, hotwords, hotword_weight)
        self.exact_frames = _frames_that_fit(len(self.vocabulary) - 1, self.beam)

    def decode(self, log_probs: Any, hotwords: Iterable[str] | None = None) -> list[Hypothesis]:
        """The n-best list, best first. `hotwords` take the place of the decoder's own for this call."""
        stream = self.start(hotwords)
        stream.push(log_probs)
        return stream.finish()

    def decode_batch(
        self, batch: Iterable[Any], workers: int = 1, hotwords: Sequence[Iterable[str]] | None = None
    ) -> list[list[Hypothesis]]:
        """An n-best list for each unpadded [T, V] array. `hotwords` has a list for each of them."""
        batch = list(batch)
        if hotwords is not None and (
            len(hotwords) != len(batch) or any(isinstance(h, str) for h in hotwords)
        ):
            raise UserError(
                f"decode_batch needs one list of hotwords for each of its {len(batch)} utterances"
            )

        def decode(i: int) -> list[Hypothesis]:
            try:
                return self.decode(batch[i], None if hotwords is None else hotwords[i])
            except UserError as error:
                raise UserError(f"utterance {i}: {error}") from None

        if _positive("workers", workers) == 1:
            return list(map(decode, range(len(batch))))
        with ThreadPoolExecutor(workers) as pool:
            return list(pool.map(decode, range(len(batch))))

    def greedy(self, log_probs: Any) -> Hypothesis:
        """The best path, with no language model or hotwords."""
        return greedy_search(log_probs, self.vocabulary, self.frame_seconds)

    def start(self, hotwords: Iterable[str] | None = None) -> "CtcStream":
        """Begin an utterance whose frames come in pieces."""
        return CtcStream(self, self.fusion if hotwords is None else self.fusion.with_hotwords(hotwords))


class CtcStream:
    """One utterance's search. However its frames are split, the result is that of `decode`."""

    def __init__(self, decoder: CtcDecoder, fusion: Fusion) -> None:
        self._decoder, self._fusion = decoder, fusion
        self._tables, self._callback = fusion.open()
        self._frames: list[Shortlist] = []
        self._length = 0
        doublings = max(math.log2(decoder.beam), 3)
        self._margin = TOKEN_MARGIN * doublings
        keep = min(decoder.nbest or _ALTERNATIVES, decoder.beam)
        limits = decoder.vocabulary.blank, decoder.beam, keep, decoder.exact_frames, fusion.active
        pruning = math.exp(-BEAM_MARGIN * doublings), fusion.reach
        self._search = np.array([(*limits, *pruning, 0, 0, 1, 0, 1.0, 0.0)], SEARCH)
        self._offered, self._links = np.zeros(len(decoder.vocabulary)), np.empty(4096, LINK)
        self._allocate(min(decoder.beam, 256) + 1)
        self._prefixes[0], self._states[:1] = (1.0, 0.0, 1.0, 0.0, 1, 0, 0, END, 0), fusion.start
        self._ranks["p"][0] = 1.0

    def push(self, log_probs: Any) -> None:
        """Add the next [T, V] frames. Frames that are refused leave the search as it was."""
        decoder = self._decoder
        frames = as_frames(log_probs, len(decoder.vocabulary))
        listed = shortlist(frames, decoder.beam, self._margin, decoder.exact_frames - self._length)
        self._frames.append(listed)
        self._length += len(frames)
        t = 0
        while True:
            beam = self._prefixes, self._states, self._ranks, self._links, self._index, self._offered
            t = advance(self._search, self._tables, *listed, t, *beam)
            if t == len(frames):
                return
            self._grow()

    def finish(self) -> list[Hypothesis]:
        """The n-best list if the utterance ends here. More frames may follow, so it serves partial results."""
        decoder, search = self._decoder, self._search[0]
        ranks = self._ranked()
        states = self._states[ranks["slot"]]
        if self._fusion.active:
            extend_all(self._tables, states, np.full(len(states), END))
        ctc = np.log(ranks["p"]) + (math.log(search["scale"]) + search["log_scale"])
        ctc -= self._prefixes["fused"][ranks["slot"]]
        totals = ctc + states["total"]
        self._frames = [Shortlist.join(self._frames)]
        buffer, hypotheses = np.empty(self._length, np.int32), []
        for k in np.argsort(-totals, kind="stable")[: decoder.nbest].tolist():
            tokens = buffer[trace(self._prefixes, ranks["slot"][k], self._links, buffer) :].tolist()
            parts = dict(zip(PARTS, states[k].item(), strict=False))
            scores = {"ctc": float(ctc[k])} | {name: parts[name] for name in self._fusion.parts}
            words = partial(align_words, tokens, self._frames[0], decoder.vocabulary, decoder.frame_seconds)
            hypotheses.append(
                Hypothesis(decoder.vocabulary.text(tokens), tokens, float(totals[k]), scores, words)
            )
        return hypotheses

    def _ranked(self) -> np.ndarray:
        base = self._search["half"][0] * (len(self._ranks) // 2)
        return self._ranks[base : base + self._search["count"][0]]

    def _allocate(self, room: int) -> None:
        self._prefixes, self._states = np.empty(2 * room, PREFIX), np.empty(2 * room, STATE)
        self._ranks, self._index = np.empty(2 * room, RANK), np.empty((8 * room, 2), np.int64)
        self._ranks["slot"] = np.arange(2 * room)

    def _grow(self) -> None:
        ranks = self._ranked()
        if self._search["links"][0] + len(ranks) > len(self._links):
            self._links = np.concatenate([self._links, np.empty_like(self._links)])
            return
        prefixes, states = self._prefixes[ranks["slot"]], self._states[ranks["slot"]]
        self._allocate(min(2 * len(self._ranks), self._decoder.beam + 1))
        self._prefixes[: len(ranks)], self._states[: len(ranks)] = prefixes, states
        self._ranks["p"][: len(ranks)], self._search["half"] = ranks["p"], 0


def _positive(name: str, value: Any) -> int:
    if not isinstance(value, Integral) or value < 1:
        raise UserError(f"{name} must be a whole number of at least 1, not {value!r}")
    return int(value)


def _frames_that_fit(labels: int, beam: int) -> int:
    """The most frames whose label sequences all fit in the beam."""
    if labels <= 1:
        return 2 * beam - 2
    # A sequence's first label takes a frame; each further one takes one more, or two if it is a repeat.
    frames, total, fewer, exactly = 0, 1, 0, labels
    while total + exactly <= beam:
        frames, total, fewer, exactly = frames + 1, total + exactly, exactly, exactly * (labels - 1) + fewer
    return frames
