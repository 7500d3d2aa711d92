"""Reading users' text files, and writing files that are whole or absent."""

import gzip
import json
import lzma
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from asrkit.errors import UserError

_OPENERS: dict[str, Callable[..., IO[Any]]] = {".gz": gzip.open, ".xz": lzma.open}  # type: ignore[dict-item]


def user_path(path: str | os.PathLike[str]) -> Path:
    """With ~ as home. Unlike Path.expanduser, this lets a file's own name begin with a tilde."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


@contextmanager
def open_input(path: str | Path, mode: str = "rb", **options: Any) -> Iterator[IO[Any]]:
    """Open a plain, .gz or .xz file. A failure to open or unpack it becomes a UserError."""
    try:
        with _OPENERS.get(Path(path).suffix.lower(), open)(path, mode, **options) as file:
            yield file
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise UserError(f"{path}: cannot be read: {getattr(error, 'strerror', None) or error}") from None


def read_lines(path: str | Path, encoding: str = "utf-8") -> Iterator[str]:
    """The lines of a text file, each with its "\\n", whichever line ends it was saved with."""
    codec = "utf-8-sig" if encoding.lower() in ("utf-8", "utf8") else encoding
    try:
        with open_input(path, "rt", encoding=codec, errors="surrogateescape") as file:
            for number, line in enumerate(file, 1):  # noqa: B007 (the message below uses it)
                if not line.isascii():
                    line.encode()  # Bytes that did not decode fail here, where their line is known.
                yield line
    except UnicodeError as error:
        where = f"{path}:{number}" if isinstance(error, UnicodeEncodeError) else path
        raise UserError(
            f"{where}: not {encoding} text. Save it as UTF-8, "
            "or name its encoding with the `encoding` option (--encoding, or data.encoding in training)."
        ) from None
    except LookupError:
        raise UserError(f"unknown encoding '{encoding}'") from None


@contextmanager
def replacing(path: str | Path) -> Iterator[Path]:
    """Yield a scratch path that takes `path`'s place only once it has been written in full."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: str | Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: str | Path, value: object) -> None:
    write_text(path, json.dumps(value, ensure_ascii=False, indent=1) + "\n")


def cache_dir() -> Path:
    """Where rebuildable data lives: $ASRKIT_CACHE, or asrkit/ in the user's cache folder."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("ASRKIT_CACHE") or user_cache / "asrkit")
