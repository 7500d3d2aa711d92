"""Preparing a corpus with a model: cutting long recordings, and finding transcripts that do not fit."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from asrkit.data.audio import AudioError
from asrkit.data.corpus import Corpus, Utterance
from asrkit.infer.recognizer import Recognizer
from asrkit.search.alignment import Alignment
from asrkit.text.scripts import SENTENCE_END

_MARGIN = 0.3  # Seconds kept around the words, where the pause allows.
_LONG_PAUSE = 1.5  # Seconds. Such a pause always ends an utterance.
_SENTENCE_BONUS = 0.3  # Seconds of pause that a full stop or a line's end is worth.
_MOST_DOUBTFUL = 0.25  # The share of an utterance's words.


@dataclass
class Curation:
    corpus: Corpus  # Long recordings are replaced by their utterances; all others are as they were.
    ranking: list[dict[str, Any]]  # A row for each of the source's readable entries, the worst fit first.
    notes: list[str]


def curate(recognizer: Recognizer, corpus: Corpus, longest_seconds: float) -> Curation:
    """Unreadable audio stays in the corpus, for the health report to name."""
    unreadable = set()
    if recognizer.model.form.medium != "audio":
        longest_seconds = np.inf  # Only audio has segments.

    def signal(position: int, utterance: Utterance) -> Iterator[np.ndarray]:
        with suppress(AudioError):
            yield from recognizer.model.form.stream(utterance)
            return
        unreadable.add(position)

    batches = recognizer.encode(signal(*each) for each in enumerate(corpus))
    alignments = recognizer.alignments(batches, corpus.column("text").to_pylist())
    ranking, notes = [], list[str]()

    def utterances() -> Iterator[Utterance]:
        for position, (source, alignment) in enumerate(zip(corpus, alignments, strict=True)):
            if position not in unreadable:
                doubtful = [word.word for word in alignment.words if word.doubtful]
                row = {"id": source.id, "misfit": round(alignment.misfit, 4), "origin": source.origin}
                ranking.append(row | {"text": source.text, "doubtful": doubtful})
            if position in unreadable or alignment.duration <= longest_seconds:
                yield source
            else:
                yield from cut(source, alignment, longest_seconds, notes)

    kept = Corpus.from_utterances(utterances())
    return Curation(kept, sorted(ranking, key=lambda row: -row["misfit"]), notes)


def cut(source: Utterance, alignment: Alignment, longest: float, notes: list[str]) -> Iterator[Utterance]:
    """Utterances that hold no speech without text, and no text without speech. The rest goes in `notes`."""
    words, text, shift = alignment.words, alignment.text, source.offset or 0.0
    places = [0]
    for word in words:
        places.append(text.index(word.word, places[-1]) + len(word.word))
    starts, ends = np.array([(word.start, word.end) for word in words]).reshape(-1, 2).T
    absent = np.array([word.doubtful for word in words], bool) & (starts == ends)
    skips = np.array(alignment.skipped).reshape(-1, 2)
    # Everything that is heard, so that a margin reaches no more than half way to the next thing.
    sounds = np.r_[np.c_[starts, ends][ends > starts], skips, [[-np.inf] * 2, [np.inf] * 2]]
    openings, closings = np.sort(sounds, 0).T

    # Place i lies between words i and i + 1.
    pauses = starts[1:] - ends[:-1]
    parted = np.searchsorted(skips[:, 0], starts[1:]) > np.searchsorted(skips[:, 0], ends[:-1])
    breaks = np.flatnonzero(parted | (pauses > _LONG_PAUSE) | (absent[1:] != absent[:-1])) + 1
    closed = [
        bool(SENTENCE_END.search(word.word) or re.match(r"[ \t]*\n", text[place : place + 9]))
        for word, place in zip(words[:-1], places[1:-1], strict=True)
    ]
    merits = pauses + _SENTENCE_BONUS * np.array(closed)

    def note(start: float, end: float, cause: str) -> None:
        notes.append(
            f"{source.origin}: {source.id}: {shift + start:.1f}-{shift + end:.1f} s left out: {cause}"
        )

    for start, end in skips:
        note(start, end, "speech that the transcript lacks")
    if not words:
        note(0, alignment.duration, "it is long and has no transcript")
    runs = list(pairwise([0, *breaks, len(words)])) if words else []
    for first, stop in _divided(runs, starts, ends, merits, longest - 2 * _MARGIN):
        said = " ".join(text[places[first] : places[stop]].split())
        start, end = starts[first], ends[stop - 1]
        if end == start:
            note(start, end, f"not found in the audio: {_shortened(said)}")
        elif np.mean([word.doubtful for word in words[first:stop]]) > _MOST_DOUBTFUL:
            note(start, end, f"the words are doubtful: {_shortened(said)}")
        else:
            before = closings[np.searchsorted(closings, start, "right") - 1]
            after = openings[np.searchsorted(openings, end)]
            start = max(start - _MARGIN, (before + start) / 2, 0.0)
            end = min(end + _MARGIN, (end + after) / 2, alignment.duration)
            offset = round(float(shift + start), 3)
            name, duration = f"{source.id}-{round(offset * 1000):08}", round(float(shift + end) - offset, 3)
            yield source._replace(id=name, text=said, offset=offset, duration=duration)


def _divided(
    runs: Sequence[tuple[int, int]], starts: np.ndarray, ends: np.ndarray, merits: np.ndarray, longest: float
) -> Iterator[tuple[int, int]]:
    """Each run of words, split at its best pause again and again until every part fits."""
    waiting = list(runs)[::-1]
    while waiting:
        first, stop = waiting.pop()
        if stop - first == 1 or ends[stop - 1] - starts[first] <= longest:
            yield first, stop
            continue
        # Of two like pauses, the one that leaves no scrap is better.
        shorter = np.minimum(
            ends[first : stop - 1] - starts[first], ends[stop - 1] - starts[first + 1 : stop]
        )
        worth = (merits[first : stop - 1] + 0.01) * (shorter / (longest / 5)).clip(max=1)
        split = first + 1 + int(worth.argmax())
        waiting += [(split, stop), (first, split)]


def _shortened(text: str) -> str:
    return repr(text if len(text) <= 80 else f"{text[:38]} ... {text[-38:]}")
