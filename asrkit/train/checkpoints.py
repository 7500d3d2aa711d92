"""last.ckpt to resume from, and the best weights so far to average."""

import io
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from asrkit.errors import UserError
from asrkit.files import replacing

VERSION = 1
Weights = Mapping[str, Tensor]


def average(many: Iterable[Weights]) -> dict[str, Tensor]:
    """A running mean, so that one checkpoint at a time is in memory and equal ones change nothing."""
    mean: dict[str, Tensor] = {}
    for count, weights in enumerate(many, 1):
        for name, value in weights.items():
            if count > 1 and value.is_floating_point():
                mean[name] += (value - mean[name]) / count
            else:
                mean[name] = value.clone()
    return mean


class Checkpoints:
    def __init__(self, folder: Path, keep: int) -> None:
        self.folder, self.keep = folder, keep
        self.last = folder / "last.ckpt"
        self.history: list[tuple[int, float]] = []  # The step and dev error of each validation.

    def best_steps(self) -> list[int]:
        """The best first; among equals, the later."""
        return [
            step for step, _ in sorted(self.history, key=lambda entry: (entry[1], -entry[0]))[: self.keep]
        ]

    def weights(self, step: int) -> Weights:
        return self._read(self._path(step))["state_dict"]

    def resume(self) -> dict[str, Any] | None:
        if not self.last.exists():
            return None
        state = self._read(self.last)
        self.history = state["history"]
        return state

    def save(self, step: int, weights: Weights, rest: Mapping[str, Any]) -> None:
        """Nothing is deleted until the last.ckpt that no longer needs it is in place."""
        for scrap in self.folder.glob(".*.partial"):
            scrap.unlink()
        best = self.best_steps()
        if step in best:
            self._write(self._path(step), {"state_dict": weights})
        self._write(self.last, {"step": step, "history": self.history, "state_dict": weights, **rest})
        for stale in set(self.folder.glob("step-*.ckpt")) - set(map(self._path, best)):
            stale.unlink()

    def _path(self, step: int) -> Path:
        return self.folder / f"step-{step}.ckpt"

    @staticmethod
    def _write(path: Path, state: Mapping[str, Any]) -> None:
        # Through memory, because torch.save hides why a write failed.
        torch.save({"version": VERSION, **state}, buffer := io.BytesIO())
        try:
            with replacing(path) as scratch:
                scratch.write_bytes(buffer.getbuffer())
        except OSError as error:
            raise UserError(
                f"{path}: cannot be written: {error.strerror}. Earlier checkpoints are whole; "
                "mend this, then run the same command to go on."
            ) from None

    @staticmethod
    def _read(path: Path) -> dict[str, Any]:
        try:
            state = torch.load(path, map_location="cpu", weights_only=True)
            version = state["version"]
        except Exception as error:
            raise UserError(f"{path}: not a readable checkpoint ({type(error).__name__})") from None
        if version > VERSION:
            raise UserError(f"{path}: format version {version} needs a newer asrkit")
        return state
