"""Decoding a whole corpus and scoring the result."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from time import perf_counter

import numpy as np

from asrkit.data.audio import AudioError
from asrkit.data.cache import AudioCache
from asrkit.data.corpus import Corpus, Utterance
from asrkit.data.media import Form
from asrkit.infer.recognizer import Encoded, Recognizer, Transcript
from asrkit.search.options import SearchOptions
from asrkit.text.scoring import Score, Tally

log = logging.getLogger(__name__)

_LONGEST_CACHED = 600  # Seconds. The cache reads an utterance whole.


@dataclass
class Evaluation:
    """What one search made of a test set. `hypotheses` are the transcripts, normalised like references."""

    test: "TestSet"
    options: SearchOptions
    transcripts: list[Transcript]
    hypotheses: list[str]
    tally: Tally
    seconds: float  # Reading, encoder and search.

    @cached_property
    def score(self) -> Score:
        return self.tally.score()

    @cached_property
    def by_language(self) -> dict[str, Score]:
        groups = defaultdict(list)
        for position, language in enumerate(self.test.corpus.column("language").to_pylist()):
            groups[language or "unknown"].append(position)
        if set(groups) == {"unknown"}:
            return {}
        return {language: self.tally.score(positions) for language, positions in sorted(groups.items())}


class TestSet:
    """A corpus before a recogniser. Nothing is left out: what cannot be read is heard as silence."""

    __test__ = False

    def __init__(
        self, recognizer: Recognizer, corpus: Corpus, cache: AudioCache | Form | None = None
    ) -> None:
        self.recognizer, self.corpus, self.cache = recognizer, corpus, cache
        self.references = list(corpus.texts(recognizer.normalizer))
        self.unreadable: dict[str, str] = {}
        self._kept: list[Encoded] | None = None
        self._encoder_seconds = 0.0

    @cached_property
    def missing(self) -> Counter[str]:
        """What the references have and the model's vocabulary lacks."""
        return self.recognizer.tokenizer.missing(self.references)

    def _signal(self, utterance: Utterance) -> Iterator[np.ndarray]:
        try:
            if self.cache and 0 < utterance.duration <= _LONGEST_CACHED:
                yield self.cache.read(utterance)
            else:
                yield from self.recognizer.model.form.stream(utterance)
        except AudioError as error:
            if utterance.id not in self.unreadable:
                log.warning(f"counted as errors: {error}")
            self.unreadable[utterance.id] = str(error)

    def keep_encoded(self) -> "TestSet":
        """Run the encoder now, once for all later searches."""
        if self._kept is None:
            started = perf_counter()
            self._kept = list(self.encoded())
            self._encoder_seconds = perf_counter() - started
        return self

    def encoded(self) -> Iterable[Encoded]:
        return self.recognizer.encode(map(self._signal, self.corpus)) if self._kept is None else self._kept

    def evaluate(self, options: SearchOptions) -> Evaluation:
        started = perf_counter()
        transcripts = self.recognizer.decode(self.encoded(), options)
        seconds = perf_counter() - started + self._encoder_seconds
        hypotheses = self.recognizer.normalizer.many(transcript.text for transcript in transcripts)
        tally = Tally(self.references, hypotheses, self.recognizer.phones)
        return Evaluation(self, options, transcripts, hypotheses, tally, seconds)
