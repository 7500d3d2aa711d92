"""A trained model, ready for use."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, overload

import numpy as np
import safetensors.torch
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from asrkit.data.audio import read_audio, to_waveform
from asrkit.errors import UserError, unknown
from asrkit.infer import folder as store
from asrkit.models.model import Model
from asrkit.search.options import SearchOptions, fitting_searches
from asrkit.search.result import Hypothesis, Word
from asrkit.search.searches import Searcher
from asrkit.text.normalize import Normalizer
from asrkit.text.tokenizers import Tokenizer

LONGEST_SECONDS = 600
# A file, an array with its rate, or an array whose rate is given beside it.
Audio = str | os.PathLike[str] | tuple[Any, int] | np.ndarray | Tensor


@dataclass
class Transcript:
    """The best hypothesis for one input, and the n-best list that it leads."""

    text: str
    words: list[Word]
    score: float
    nbest: list[Hypothesis]


@dataclass
class Encoded:
    """The encoder's output for the inputs at `positions`."""

    positions: list[int]
    frames: Tensor
    lengths: Tensor


@dataclass
class Recognizer:
    model: Model
    normalizer: Normalizer
    tokenizer: Tokenizer
    phones: bool = False
    languages: Mapping[str, Sequence[int]] = field(default_factory=dict)  # The columns that each one uses.
    default_search: Mapping[str, Any] = field(default_factory=dict)

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    def options(self, search: str | None = None, **changes: Any) -> SearchOptions:
        """The model's default search, or the named one with plain defaults, and then `changes`."""
        plainest = fitting_searches(list(self.model.heads))[0]
        base = {"name": search} if search else {"name": plainest, **self.default_search}
        needs_beam = any(changes.get(name) for name in ("lm", "neural_lm", "hotwords", "beam", "nbest"))
        if not search and needs_beam and base["name"] == "greedy":
            base["name"] = "beam"
        return SearchOptions().updated({**base, **changes})

    def searcher(self, options: SearchOptions) -> Searcher:
        if options.language is not None and options.language not in self.languages:
            if not self.languages:
                raise UserError("search.language needs a model whose training data named its languages")
            raise unknown("language", options.language, self.languages)
        allowed = None if options.language is None else self.languages[options.language]
        heads = dict(self.model.heads.items())
        return Searcher(heads, self.tokenizer.vocabulary, self.model.frame_seconds, options, allowed)

    def encode(
        self, waveforms: Iterable[np.ndarray], batch_seconds: float | None = None
    ) -> Iterator[Encoded]:
        """Run the encoder on batches of like length. It reads a bounded way ahead."""
        budget = (batch_seconds or (120 if self.device.type == "cpu" else 1000)) * self.model.sample_rate
        waiting: dict[int, np.ndarray] = {}
        held = 0
        for position, waveform in enumerate(waveforms):
            waiting[position] = waveform
            held += len(waveform)
            if held >= 16 * budget:
                yield from self._encode_sorted(waiting, budget)
                waiting, held = {}, 0
        yield from self._encode_sorted(waiting, budget)

    def _encode_sorted(self, waveforms: Mapping[int, np.ndarray], budget: float) -> Iterator[Encoded]:
        order = sorted(waveforms, key=lambda position: -len(waveforms[position]))
        while order:
            longest = max(len(waveforms[order[0]]), self.model.sample_rate)
            count = max(1, int(budget // longest))
            # On a CPU, padding costs as much as speech.
            shortest = 0.7 * longest - self.model.sample_rate if self.device.type == "cpu" else 0
            positions = [position for position in order[:count] if len(waveforms[position]) >= shortest]
            del order[: len(positions)]
            audio = [torch.tensor(waveforms[position]) for position in positions]
            lengths = torch.tensor([len(samples) for samples in audio], device=self.device)
            with torch.inference_mode():
                encoded = self.model.encode(pad_sequence(audio, batch_first=True).to(self.device), lengths)
            yield Encoded(positions, *encoded)

    def decode(self, batches: Iterable[Encoded], options: SearchOptions) -> list[Transcript]:
        """Search the encoder's output. Transcripts come in the order of the inputs."""
        searcher = self.searcher(options)
        found: dict[int, list[Hypothesis]] = {}
        for batch in batches:
            with torch.inference_mode():
                found.update(zip(batch.positions, searcher(batch.frames, batch.lengths), strict=True))
        return [Transcript(n[0].text, n[0].words, n[0].score, n) for _, n in sorted(found.items())]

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

        Keywords choose the search: `search="beam", lm="lm.arpa", hotwords=["..."]`.
        """
        inputs = audio if isinstance(audio, list) else [audio]
        waveforms = (self.waveform(item, sample_rate) for item in inputs)
        transcripts = self.decode(self.encode(waveforms), self.options(**search))
        return transcripts if isinstance(audio, list) else transcripts[0]

    def waveform(self, audio: Audio, sample_rate: int | None = None) -> np.ndarray:
        """One channel at the model's rate."""
        rate, name = self.model.sample_rate, "the array"
        if isinstance(audio, str | os.PathLike):
            samples, name = read_audio(Path(audio), rate), str(audio)
        else:
            array, its_rate = audio if isinstance(audio, tuple) and len(audio) == 2 else (audio, sample_rate)
            if not isinstance(array, np.ndarray | Tensor):
                raise UserError(
                    f"audio is a path, an array or an (array, rate) pair, not {type(array).__name__}"
                )
            if its_rate is None:
                raise UserError("an array needs its rate: pass (array, rate), or sample_rate=")
            samples = to_waveform(
                array.numpy(force=True) if isinstance(array, Tensor) else array, its_rate, rate
            )
        refuse_long(name, len(samples) / rate)
        return samples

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


def refuse_long(name: str, seconds: float) -> None:
    if seconds > LONGEST_SECONDS:
        raise UserError(
            f"{name}: {seconds:.0f} s of audio is over the limit of {LONGEST_SECONDS} s. Cut it at pauses."
        )
