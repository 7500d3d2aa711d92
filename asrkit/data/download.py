"""Fetching a recipe's corpus."""

import fcntl
import hashlib
import logging
import shutil
import tarfile
import zlib
from collections.abc import Sequence
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from asrkit.errors import UserError
from asrkit.files import cache_dir

log = logging.getLogger(__name__)


def download(name: str, urls: Sequence[str]) -> Path:
    """Unpack tar archives into one folder of the cache. Each is fetched once, and counts only when whole."""
    home = cache_dir() / "corpora" / name
    folder, scratch = home / "files", home / "partial"
    home.mkdir(parents=True, exist_ok=True)
    with (home / "lock").open("w") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)  # Several ranks may arrive together.
        for url in urls:
            done = home / f"{hashlib.sha256(url.encode()).hexdigest()[:12]}.done"
            if done.exists():
                continue
            log.info(f"downloading {url} into {folder}")
            try:
                with urlopen(url, timeout=60) as response, scratch.open("wb") as file:
                    shutil.copyfileobj(response, file)
                with tarfile.open(scratch) as archive:
                    archive.extractall(folder, filter="data")
            except (OSError, ValueError, EOFError, HTTPException, tarfile.TarError, zlib.error) as error:
                cause = str(error).splitlines()[0].rstrip(":")
                raise UserError(
                    f"{url}: cannot be fetched: {cause}. If you have the corpus, give corpus=PATH."
                ) from None
            finally:
                scratch.unlink(missing_ok=True)
            done.touch()
    inside = list(folder.iterdir())
    return inside[0] if len(inside) == 1 else folder
