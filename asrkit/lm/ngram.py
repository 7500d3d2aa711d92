"""Back-off n-gram language models: loading, caching and querying."""

import ctypes
import hashlib
import logging
import mmap
import os
from collections.abc import Iterable
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from asrkit.errors import UserError
from asrkit.files import cache_dir, replacing, user_path
from asrkit.lm.arpa import MAX_ORDER, read_arpa
from asrkit.lm.automaton import ABSENT, NODE, ROOT, child, helper, kernel

log = logging.getLogger(__name__)

# (context, word) -> the next context; a negative word fetches the score of that call instead.
CALLBACK = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_int64, ctypes.c_int64)
_CACHE_FORMAT = 2
_HEADER = 5  # 64-bit words: the source's stamp, a checksum of all that follows, order, rows, text bytes.


class NgramLM:
    """An n-gram model. Word i is `words[i]`, from 1, and its 1-gram is row i of `table`."""

    def __init__(self, path: Path, table: np.ndarray, words: list[str], order: int) -> None:
        self.path, self.table, self.words, self.order = path, table, words, order

    @cached_property
    def ids(self) -> dict[str, int]:
        return dict(zip(self.words[1:], range(1, len(self.words)), strict=True))

    @cached_property
    def marks(self) -> tuple[int, ...]:
        """The numbers of <s>, </s> and <unk>."""
        return tuple(self.ids.get(mark) or self.ids[mark.upper()] for mark in ("<s>", "</s>", "<unk>"))

    def __contains__(self, word: str) -> bool:
        return self.ids.get(word, self.marks[2]) != self.marks[2]

    def __reduce__(self) -> tuple[Any, ...]:
        return load_lm, (self.path,)

    def callback(self) -> Any:
        """For a model that is not in `table`: a CALLBACK for one thread, in which <s> is a context."""
        return None

    def score_units(self, units: Iterable[str]) -> np.ndarray:
        """The natural-log probability of each unit of a sentence, and then of its end."""
        start, end, unknown = self.marks
        units = units.split() if isinstance(units, str) else units
        words = np.array([*(self.ids.get(unit, unknown) for unit in units), end])
        scores, callback = np.empty(len(words)), self.callback()
        _score_all(self.table, address(callback), start, words, scores)
        return scores


def address(callback: Any) -> int:
    return (ctypes.cast(callback, ctypes.c_void_p).value or 0) if callback else 0


@intrinsic
def _call(typing: Any, function: Any, context: Any, word: Any) -> Any:
    """Call the CALLBACK at an address. Unlike a ctypes argument, this lets the caller be cached."""

    def generate(target: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(ir.DoubleType(), [ir.IntType(64)] * 2)
        return builder.call(builder.inttoptr(args[0], kind.as_pointer()), args[1:])

    return types.float64(types.int64, types.int64, types.int64), generate


@helper
def query(table: np.ndarray, callback: int, context: int, word: int) -> tuple[float, int]:
    """ln p(word | context), and the shortest context that predicts the same as all words so far.

    The table may come from a file, so every link is checked and every walk is bounded.
    """
    if callback:
        following = np.int64(_call(callback, context, word))  # type: ignore[call-arg]
        return _call(callback, 0, -1), following  # type: ignore
    score, row = 0.0, ABSENT
    for _ in range(MAX_ORDER + 1):
        if not 0 <= context < len(table):
            break
        row = child(table, context, word)
        if row != ABSENT:
            score += table[row].score
            break
        score += table[context].rest
        context = table[context].link
    for _ in range(MAX_ORDER):
        if not 0 < row < len(table):
            break
        if table[row].rest != 0:
            return score, row
        row = table[row].link
    return score, ROOT


@kernel
def _score_all(table: np.ndarray, callback: int, context: int, words: np.ndarray, scores: np.ndarray) -> None:
    for i in range(len(words)):
        scores[i], context = query(table, callback, context, words[i])


def load_lm(path: str | Path | NgramLM) -> NgramLM:
    """Load an ARPA file (plain, .gz or .xz) or a KenLM binary. A model that is loaded already passes."""
    if isinstance(path, NgramLM):
        return path
    if not isinstance(path, str | os.PathLike):
        raise UserError(f"a language model is the path of an ARPA or KenLM file, not a {type(path).__name__}")
    path = user_path(path).absolute()
    try:
        if path.exists() and not path.is_file():
            raise UserError(f"{path}: a language model must be an ordinary file")
        with path.open("rb") as file:
            status, head = os.fstat(file.fileno()), file.read(1 << 20)
    except OSError as error:
        raise UserError(f"{path}: cannot be read: {error.strerror}") from None
    # The change time shows edits that restore the modification time. The head covers small files,
    # which can be rewritten within one tick of the clock.
    facts = _CACHE_FORMAT, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return _load(path, _digest(repr(facts).encode() + head), head.startswith(b"mmap lm "))


@lru_cache(maxsize=2)
def _load(path: Path, stamp: int, binary: bool) -> NgramLM:
    if binary:
        from asrkit.lm.kenlm_binary import KenlmBinary

        return KenlmBinary(path)
    cache = cache_dir() / "lm" / f"{_digest(os.fsencode(path.resolve())):016x}.ngram"
    parts = _read_cache(cache, stamp)
    if parts is None:
        parts = read_arpa(path)
        try:
            _write_cache(cache, stamp, *parts)
        except OSError as error:
            log.warning("%s will be parsed again next time: cannot write %s: %s", path, cache, error.strerror)
    return NgramLM(path, *parts)


def _digest(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8])


def _checksum(*parts: np.ndarray) -> int:
    return sum(int(part.view(np.uint32).sum(dtype=np.uint32)) for part in parts) % 2**32


def _write_cache(cache: Path, stamp: int, table: np.ndarray, words: list[str], order: int) -> None:
    text = "\n".join(words).encode()
    sizes = np.array([order, len(table), len(text)], np.uint64)
    parts = sizes, table.view(np.uint8), np.frombuffer(text + bytes(-len(text) % 4), np.uint8)
    with replacing(cache) as scratch, scratch.open("wb") as file:
        for part in (np.array([stamp, _checksum(*parts)], np.uint64), *parts):
            file.write(part.data)


def _read_cache(cache: Path, stamp: int) -> tuple[np.ndarray, list[str], int] | None:
    """None if the cache is absent, stale or damaged."""
    try:
        with cache.open("rb") as file:
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        source, checksum, order, rows, size = np.frombuffer(data, np.uint64, _HEADER).tolist()
        if source != stamp or checksum != _checksum(np.frombuffer(data, np.uint32, offset=16)):
            return None
        table = np.frombuffer(data, NODE, rows, offset=8 * _HEADER)
        words = data[8 * _HEADER + table.nbytes :][:size].decode().split("\n")
    except (OSError, ValueError, OverflowError):
        return None
    return (table, words, order) if len(words) < len(table) else None
