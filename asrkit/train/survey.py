"""One look at every training transcript: its size, its alphabet, and whether it can be learned."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from asrkit.data.audio import AudioError
from asrkit.data.corpus import Corpus
from asrkit.data.examples import frames_needed
from asrkit.data.media import probe
from asrkit.text.normalize import Normalizer
from asrkit.text.tokenizers import Tokenizer

SAMPLE = 30_000  # Transcripts: enough for subwords, and quick to train on.


@dataclass
class Survey:
    corpus: Corpus
    normalizer: Normalizer

    def __post_init__(self) -> None:
        seen, bounds = np.zeros(0x110000, bool), []
        for chunk in self.corpus.text_chunks():
            joined = "\n".join([*self.normalizer.many(chunk), ""])
            narrow = joined.isascii()
            codes = np.frombuffer(
                joined.encode("ascii" if narrow else "utf-32-le"), np.uint8 if narrow else np.uint32
            )
            # Most chunks hold nothing new, which deleting the known bytes shows far sooner than a look-up.
            fresh = (
                codes.tobytes().translate(None, bytes(np.flatnonzero(seen[:128]).tolist()))
                if narrow
                else codes
            )
            seen[np.frombuffer(fresh, codes.dtype)] = True
            ends = np.flatnonzero(codes == ord("\n"))
            repeats = np.searchsorted(np.flatnonzero(codes[1:] == codes[:-1]), ends)
            bounds.append((np.diff(ends, prepend=-1) + np.diff(repeats, prepend=0)).astype(np.int32))
        self.alphabet = [char for char in map(chr, np.flatnonzero(seen)) if not char.isspace()]
        # No tokenizer needs more frames than this: characters, doubled characters and one word start.
        self.label_bounds = np.concatenate(bounds)

    @cached_property
    def sample(self) -> list[str]:
        return list(self.corpus.spread(SAMPLE).texts(self.normalizer))

    def too_dense(
        self, tokenizer: Tokenizer, frames_for: Callable[[Tensor], Tensor], rate: int
    ) -> dict[int, str]:
        """The utterances whose labels need more frames than their audio gives, each with the cause."""
        durations = self.corpus.durations
        frames = frames_for(torch.from_numpy((durations * rate).round().astype(np.int64))).numpy()
        doubtful = np.flatnonzero((self.label_bounds > frames) & (durations > 0))
        needs = (
            frames_needed(tokenizer.encode(t)) for t in self.corpus.select(doubtful).texts(self.normalizer)
        )
        return {
            int(row): f"its transcript needs {needed} frames, and {durations[row]:.2f} s give {frames[row]}"
            for row, needed in zip(doubtful, needs, strict=True)
            if needed > frames[row]
        }

    def too_wordy(self, tokenizer: Tokenizer, most: int) -> dict[int, str]:
        """The utterances with more than `most` byte-pair tokens. A character has at most four."""
        doubtful = np.flatnonzero(4 * self.label_bounds > most)
        counts = (len(tokenizer.encode(t)) for t in self.corpus.select(doubtful).texts(self.normalizer))
        return {
            int(row): f"its transcript has {count} tokens, and Whisper has room for {most}"
            for row, count in zip(doubtful, counts, strict=True)
            if count > most
        }

    def badly_timed(self, max_seconds: float, limit: str) -> dict[int, str]:
        durations = self.corpus.durations
        causes = {
            int(row): f"{durations[row]:.1f} s is over {limit}"
            for row in np.flatnonzero(durations > max_seconds)
        }
        for row in map(int, np.flatnonzero(durations <= 0)):
            try:
                probe(self.corpus[row].audio)
                causes[row] = "its audio is empty"
            except AudioError as error:
                causes[row] = str(error)
        return causes
