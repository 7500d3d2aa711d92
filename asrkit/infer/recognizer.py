"""A trained model, ready for use."""

import ctypes
import gc
import logging
import os
import platform
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any, TypeVar, overload

import numpy as np
import safetensors.torch
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from asrkit.data.corpus import Corpus, Utterance
from asrkit.errors import UserError, unknown
from asrkit.files import user_path
from asrkit.infer import folder as store
from asrkit.infer.pieces import Cutter, Piece, uncut
from asrkit.infer.seams import join, join_frames, own_frames, place_words
from asrkit.infer.stream import PAUSE, Stream, Streams
from asrkit.iteration import started
from asrkit.models.model import Model
from asrkit.search.alignment import Aligner, Alignment
from asrkit.search.options import BEAMLESS, SearchOptions, fitting_searches
from asrkit.search.result import Hypothesis, Word
from asrkit.search.searches import Searcher
from asrkit.text.normalize import Normalizer
from asrkit.text.tokenizers import Tokenizer

log = logging.getLogger(__name__)

_PROGRESS_SECONDS = 30
_MOST_READERS = 8
_KERNEL_CACHES = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY")  # Read at their first use.
# A file, an array with its rate, or an array whose rate is given beside it.
Audio = str | os.PathLike[str] | tuple[Any, int] | np.ndarray | Tensor
# One channel at the model's rate, whole or in blocks.
Signal = np.ndarray | Iterable[np.ndarray]
Result = TypeVar("Result")


@dataclass
class Transcript:
    """The best hypothesis for one input, and the n-best list that it leads."""

    text: str
    words: list[Word]
    score: float
    nbest: list[Hypothesis]


@dataclass
class Encoded:
    """The encoder's output for `pieces`. There is none for a piece with nothing to hear."""

    pieces: list[Piece]
    output: tuple[Tensor, Tensor] | None = None  # [B, T, D], and the lengths.


@dataclass
class Recognizer:
    model: Model
    normalizer: Normalizer
    tokenizer: Tokenizer
    phones: bool = False
    languages: Mapping[str, Sequence[int]] = field(default_factory=dict)  # The columns that each one uses.
    default_search: Mapping[str, Any] = field(default_factory=dict)
    chunk: float | None = None  # Seconds. With it, the offline pass hears only what a stream would.

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    def options(self, search: str | None = None, **changes: Any) -> SearchOptions:
        """The model's default search, or the named one with plain defaults, and then `changes`."""
        plainest, *others = fitting_searches(list(self.model.heads))
        base = {"name": search} if search else {"name": plainest, **self.default_search}
        needs_beam = any(changes.get(name) for name in ("lm", "neural_lm", "hotwords", "beam", "nbest"))
        if not search and needs_beam and base["name"] in BEAMLESS:
            base["name"] = next(name for name in (plainest, *others) if name not in BEAMLESS)
        return SearchOptions().updated({**base, **changes})

    def searcher(self, options: SearchOptions) -> Searcher:
        language = None if self.model.whisper else options.language  # Whisper is told it instead.
        if language is not None and language not in self.languages:
            if not self.languages:
                raise UserError("search.language needs a model whose training data named its languages")
            raise unknown("language", language, self.languages)
        allowed = None if language is None else self.languages[language]
        heads = dict(self.model.heads.items())
        return Searcher(heads, self.tokenizer.vocabulary, self.model.frame_seconds, options, allowed)

    def encode(self, signals: Iterable[Signal], batch_seconds: float | None = None) -> Iterator[Encoded]:
        """Run the encoder on batches of like length, cutting long inputs. It reads a bounded way ahead."""
        # A second of audio takes wav2vec2 about 10 MB, and a CPU gains nothing from more of them at once.
        # Other models slow down once a batch outgrows the cores' caches.
        on_cpu = 30 if self.model.pretrained and self.model.ctc else 60 * min(torch.get_num_threads(), 2)
        budget = (batch_seconds or (on_cpu if self.device.type == "cpu" else 1000)) * self.model.sample_rate
        # Blanks can answer a noise, but a decoder alone would invent words for it.
        cutter = Cutter(self.model.sample_rate, self.model.longest_seconds, not self.model.has_blank)
        cut: Any = cutter if self.model.form.medium == "audio" else partial(uncut, self.model.sample_rate)
        if self.model.pretrained and self.model.ctc and _KERNEL_CACHES[0] not in os.environ:
            # Each new length leaves 5 MB of kernels, seldom used again. Training sets its own limit.
            os.environ.update(dict.fromkeys(_KERNEL_CACHES, "64"))
        waiting: list[tuple[Piece, np.ndarray]] = []
        held = 0
        streams = ([signal] if isinstance(signal, np.ndarray) else signal for signal in signals)
        # A codec such as Opus costs as much as a small model. Three blocks reach the end of a short file.
        for position, blocks in enumerate(started(streams, 3, min(torch.get_num_threads(), _MOST_READERS))):
            for piece, samples in cut(position, blocks):
                if not len(samples):
                    yield Encoded([piece])
                    continue
                waiting.append((piece, samples))
                held += len(samples)
                if held >= 16 * budget:
                    if self.model.pretrained:
                        _release_memory()
                    yield from self._encode_sorted(waiting, budget)
                    held = 0
        yield from self._encode_sorted(waiting, budget)

    def _encode_sorted(self, waiting: list[tuple[Piece, np.ndarray]], budget: float) -> Iterator[Encoded]:
        """Empties `waiting`."""
        waiting.sort(key=lambda each: -len(each[1]))
        while waiting:
            longest = max(len(waiting[0][1]), self.model.sample_rate)
            count = max(1, int(budget // longest))
            # On a CPU, padding costs as much as speech.
            shortest = 0.7 * longest - self.model.sample_rate if self.device.type == "cpu" else 0
            batch = [each for each in waiting[:count] if len(each[1]) >= shortest]
            del waiting[: len(batch)]
            audio = [torch.tensor(samples) for _, samples in batch]
            lengths = torch.tensor([len(samples) for samples in audio], device=self.device)
            padded = pad_sequence(audio, batch_first=True).to(self.device)
            chunked = {} if self.chunk is None else {"chunk": self.model.chunk_frames(self.chunk)}
            with torch.inference_mode():
                output = self.model.encode(padded, lengths, **chunked)
            yield Encoded([piece for piece, _ in batch], output)

    def decode(self, batches: Iterable[Encoded], options: SearchOptions) -> list[Transcript]:
        """Search the encoder's output. Transcripts come in the order of the inputs."""
        return list(self.transcripts(batches, options))

    def transcripts(self, batches: Iterable[Encoded], options: SearchOptions) -> Iterator[Transcript]:
        """`decode`, giving each transcript as soon as it and those before it are ready."""
        searcher = self.searcher(options)

        def search(pieces: list[Piece], frames: Tensor, lengths: Tensor) -> list[list[Hypothesis]]:
            lists = searcher(frames, lengths)
            for piece, nbest in zip(pieces, lists, strict=True):
                if not piece.whole:
                    del nbest[1:]
                    place_words(nbest[0], piece)
            return lists

        def finish(parts: list[tuple[Piece, list[Hypothesis]]], end: Piece) -> Transcript:
            if parts and end.whole:
                nbest = parts[0][1]
            else:
                nbest = [join([(piece, found[0]) for piece, found in parts], self.tokenizer.vocabulary)]
            return Transcript(nbest[0].text, nbest[0].words, nbest[0].score, nbest)

        return _by_input(batches, search, finish)

    def alignments(self, batches: Iterable[Encoded], texts: Sequence[str]) -> Iterator[Alignment]:
        """Place each input's text in the encoder's output."""
        if (ctc := self.model.ctc) is None:
            raise UserError("alignment needs a model with a CTC head, and this one has none")
        step = self.model.frame_seconds
        aligner = Aligner(self.normalizer, self.tokenizer, step)

        def listen(pieces: list[Piece], frames: Tensor, lengths: Tensor) -> list[Any]:
            rows = zip(pieces, ctc.log_probs(frames).cpu().numpy(), lengths.tolist(), strict=True)
            return [own_frames(log_probs[:count], piece, step) for piece, log_probs, count in rows]

        def finish(parts: list[tuple[Piece, Any]], end: Piece) -> Alignment:
            return aligner(texts[end.position], *join_frames([heard for _, heard in parts]), end.end)

        return _by_input(batches, listen, finish)

    @overload
    def transcribe(
        self, audio: list[Any], sample_rate: int | None = None, **search: Any
    ) -> list[Transcript]: ...
    @overload
    def transcribe(self, audio: Audio, sample_rate: int | None = None, **search: Any) -> Transcript: ...

    def transcribe(
        self, audio: Audio | list[Any], sample_rate: int | None = None, **search: Any
    ) -> Transcript | list[Transcript]:
        """Recognise a file, an `(array, rate)` pair, or an array at `sample_rate`. A list gives a list.

        A model of images or features takes a file or an array, and for images a Pillow image too.
        Keywords choose the search: `search="beam", lm="lm.arpa", hotwords=["..."]`.
        """
        inputs = audio if isinstance(audio, list) else [audio]
        signals = (self.signal(item, sample_rate) for item in inputs)
        transcripts = self.decode(self.encode(signals), self.options(**search))
        return transcripts if isinstance(audio, list) else transcripts[0]

    @overload
    def align(self, audio: list[Any], text: list[str], sample_rate: int | None = None) -> list[Alignment]: ...
    @overload
    def align(self, audio: Audio, text: str, sample_rate: int | None = None) -> Alignment: ...
    @overload
    def align(self, audio: Corpus) -> list[Alignment]: ...

    def align(self, audio: Any, text: Any = None, sample_rate: int | None = None) -> Any:
        """Find when each word of `text` is said. Two lists, or a corpus alone, give a list."""
        several = isinstance(audio, list | Corpus)
        signals: Iterable[Signal]
        if isinstance(audio, Corpus) and text is None:
            inputs = texts = audio.column("text").to_pylist()
            signals = map(self.model.form.stream, audio)
        else:
            inputs, texts = (audio, text) if several else ([audio], [text])
            signals = (self.signal(item, sample_rate) for item in inputs)
        if not isinstance(texts, list) or len(texts) != len(inputs) or {*map(type, texts)} - {str}:
            raise UserError("align takes audio and a string, two lists of one length, or a corpus alone")
        alignments = list(self.alignments(self.encode(signals), texts))
        return alignments if several else alignments[0]

    def stream(self, sample_rate: int | None = None, **settings: Any) -> Stream:
        """Recognise live audio, by default at the model's rate. The settings are those of `streams`."""
        return self.streams(**settings).open(sample_rate)

    def streams(self, chunk: float | None = None, pause: float = PAUSE, **search: Any) -> Streams:
        """For streams that run as one batch, `chunk` seconds at a time. A `pause` ends an utterance."""
        return Streams(self, self.options(**search), chunk, pause)

    def signal(self, audio: Audio, sample_rate: int | None = None) -> Iterator[np.ndarray]:
        """In the form that the model takes, a block at a time."""
        if isinstance(audio, str | os.PathLike):
            return self.model.form.stream(Utterance("", str(user_path(audio)), ""))
        array, its_rate = audio if isinstance(audio, tuple) and len(audio) == 2 else (audio, sample_rate)
        is_picture = self.model.form.medium == "image" and hasattr(array, "getbands")
        if not isinstance(array, np.ndarray | Tensor) and not is_picture:
            raise UserError(
                f"audio is a path, an array or an (array, rate) pair, not {type(audio).__name__}. "
                "Several inputs go in a list."
            )
        return self.model.form.convert(
            array.numpy(force=True) if isinstance(array, Tensor) else array, its_rate
        )

    def save(self, folder: str | Path) -> None:
        config = {
            "model": self.model.config,
            "normalizer": asdict(self.normalizer),
            "phones": self.phones,
            "languages": self.languages,
            "search": {},
        }
        weights = {name: value.cpu().contiguous() for name, value in self.model.state_dict().items()}
        store.write_folder(Path(folder), config, safetensors.torch.save(weights), self.tokenizer)
        if self.default_search:
            store.store_search(Path(folder), self.options())


def _release_memory() -> None:
    """Loading a large model leaves a copy in reference cycles, and its varied shapes riddle the heap."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _by_input(
    batches: Iterable[Encoded],
    each: Callable[[list[Piece], Tensor, Tensor], Sequence[Any]],
    finish: Callable[[list[tuple[Piece, Any]], Piece], Result],
) -> Iterator[Result]:
    """Apply `each` to the batches, and `finish` to an input's results and last piece once all have come."""
    parts: dict[int, list[tuple[Piece, Any]]] = defaultdict(list)
    ends: dict[int, Piece] = {}
    ready: dict[int, Result] = {}
    given, seconds, noted = 0, 0.0, monotonic()
    for batch in batches:
        with torch.inference_mode():
            results = [None] if batch.output is None else each(batch.pieces, *batch.output)
        for piece, result in zip(batch.pieces, results, strict=True):
            position, seconds = piece.position, seconds + piece.end - piece.start
            parts[position].append((piece, result))
            if piece.last:
                ends[position] = piece
            if position in ends and len(parts[position]) > ends[position].number:
                heard = [part for part in parts.pop(position) if part[1] is not None]
                ready[position] = finish(sorted(heard, key=lambda part: part[0].number), ends.pop(position))
        if monotonic() > noted + _PROGRESS_SECONDS:
            log.info(f"{seconds / 60:.0f} min heard so far, and {given + len(ready):,} inputs done")
            noted = monotonic()
        while given in ready:
            yield ready.pop(given)
            given += 1
