"""A progress bar with the time left on a terminal, and a line for each validation everywhere."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from time import monotonic

import rich.progress
from rich.console import Console

from asrkit.train.steps import Schedule

log = logging.getLogger(__name__)

_QUIET_SECONDS = 60  # The longest that a log file goes without a line.


class Progress:
    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self._bar: rich.progress.Progress | None = None
        self._first: tuple[float, int] | None = None
        self._said_at = monotonic()

    @contextmanager
    def shown(self) -> Iterator[None]:
        console = Console(stderr=True)
        if not console.is_terminal or not log.isEnabledFor(logging.INFO):
            yield
            return
        columns = rich.progress.BarColumn(), rich.progress.TextColumn("{task.description}")
        # Drawn from the training thread: loader workers are forked, and must not inherit a held lock.
        with rich.progress.Progress(
            *columns, console=console, transient=True, auto_refresh=False
        ) as self._bar:
            self._task = self._bar.add_task(
                "starting", total=self.schedule.steps, completed=self.schedule.step
            )
            yield

    def update(self, losses: Mapping[str, float]) -> None:
        # The first step compiles and warms caches, so the clock starts after it.
        self._first = self._first or (monotonic(), self.schedule.step)
        if monotonic() - self._said_at < (0.2 if self._bar else _QUIET_SECONDS):
            return
        if self._bar:
            self._bar.update(
                self._task, completed=self.schedule.step, description=self._line(losses), refresh=True
            )
            self._said_at = monotonic()
        else:
            self.report(losses, {})

    def report(self, losses: Mapping[str, float], metrics: Mapping[str, float]) -> None:
        log.info(self._line({**losses, **metrics}))
        self._said_at = monotonic()

    def _line(self, figures: Mapping[str, float]) -> str:
        at = self.schedule
        parts = [
            f"epoch {round(at.epochs_done, 2):g}/{round(at.steps / at.steps_per_epoch, 2):g}",
            f"step {at.step}",
        ]
        for name, value in figures.items():
            label, _, rate = name.rpartition("/")
            is_rate = rate in ("cer", "wer", "mer", "per")
            parts.append(
                f"{label} {rate.upper()} {100 * value:.1f} %"
                if is_rate
                else f"{label} {rate} {value:.3f}".strip()
            )
        if self._first and at.step > self._first[1]:
            left = (monotonic() - self._first[0]) / (at.step - self._first[1]) * (at.steps - at.step)
            parts.append(f"{timedelta(seconds=round(left))} left")
        return "  ".join(parts)
