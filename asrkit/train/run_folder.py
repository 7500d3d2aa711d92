"""A run's folder belongs to one command: the same command resumes it, and any other is refused."""

import fcntl
import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from asrkit.errors import UserError
from asrkit.files import write_json, write_text
from asrkit.train.settings import Settings, as_list, flatten

VERSION = 1
_OURS = ("config.yaml", "checkpoints", "model", "manifests", "tokenizer", "lm", "results", "left_out.txt")
# These say how a run is carried out or decoded, not what is trained, so they may change between launches.
_FREE = re.compile(
    r"run_dir|data\.(workers|cache_gb)|checkpoint\.minutes|(search|lm)\..*|trainer\.(?!max_).*"
)


def identity(settings: Settings) -> dict[str, Any]:
    return {key: value for key, value in flatten(settings) if not _FREE.fullmatch(key)}


def automatic_folder(settings: Settings, recipe: str | None) -> str:
    digest = hashlib.sha256(json.dumps(identity(settings), sort_keys=True).encode()).hexdigest()[:6]
    name = recipe or Path(as_list(settings["data"]["train"])[0].replace("::", "-")).stem or "run"
    return str(Path("exp", f"{name}-{digest}"))


class RunFolder:
    def __init__(self, settings: Settings, leads: bool) -> None:
        self.path, self.leads = Path(settings["run_dir"]), leads
        self.model = self.path / "model"
        self._identity = identity(settings)
        self._kept: dict[str, Any] = {}
        self.record = self._earlier()

    @property
    def trained(self) -> bool:
        return (self.model / "config.json").exists()

    def _earlier(self) -> dict[str, Any] | None:
        """The record of the run that is here, if it has anything to lose."""
        file = self.path / "run.json"
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"run_dir={self.path} is a file, not a folder")
        if not file.exists():
            taken = [name for name in _OURS if (self.path / name).exists()]
            if taken and self.leads:
                raise UserError(
                    f"{self.path} is not a run, and its {taken[0]} would be overwritten. "
                    "Choose another run_dir."
                )
            return None
        try:
            record = json.loads(file.read_bytes())
            version, before = record["version"], record["identity"]
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{file}: not the record of an asrkit run. Choose another run_dir.") from None
        if version > VERSION:
            raise UserError(f"{file}: format version {version} needs a newer asrkit")
        if not self.trained and not any(self.path.glob("checkpoints/*.ckpt")):
            return None
        now = self._identity
        if changed := sorted(key for key in before.keys() | now.keys() if before.get(key) != now.get(key)):
            listed = "; ".join(f"{key} was {before.get(key)}, now {now.get(key)}" for key in changed[:4])
            raise UserError(f"{self.path} holds another run ({listed}). Choose another run_dir.")
        return record

    def restore(self, settings: Settings) -> None:
        """Put back what the first launch chose, which other hardware might choose differently."""
        for key, value in self.record["chosen"].items() if self.record else ():
            *sections, name = key.split(".")
            place = settings
            for section in sections:
                place = place[section]
            place[name] = value
        if self.record:
            settings["model"] = self.record["model"]

    def kept(self, name: str, value: Any) -> Any:
        """The value that the first launch gave for this name."""
        return self.record.get(name, value) if self.record else self._kept.setdefault(name, value)

    def check_data(self, fingerprint: str) -> None:
        if self.record and self.leads and self.record["data"] != fingerprint:
            raise UserError(
                f"the data has changed since the run in {self.path} began. Choose another run_dir."
            )

    @contextmanager
    def claimed(self, settings: Settings, fingerprint: str) -> Iterator[None]:
        """Hold the folder against other processes, with the resolved settings written into it."""
        if not self.leads:
            yield
            return
        self.path.mkdir(parents=True, exist_ok=True)
        with (self.path / ".lock").open("w") as lock:
            try:
                # A POSIX lock, because forked workers do not inherit it and so cannot keep it after a kill.
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                raise UserError(f"{self.path} is in use by a run that is still going") from None
            if self._earlier() != self.record:
                raise UserError(f"another run has just begun in {self.path}")
            if not self.record:
                chosen = {
                    key: value for key, value in identity(settings).items() if not key.startswith("model.")
                }
                record = {
                    "identity": self._identity,
                    "chosen": chosen,
                    "model": settings["model"],
                    "data": fingerprint,
                }
                write_json(self.path / "run.json", {"version": VERSION, **record, **self._kept})
            if not self.trained:
                write_text(
                    self.path / "config.yaml", yaml.safe_dump(settings, allow_unicode=True, sort_keys=False)
                )
            yield
