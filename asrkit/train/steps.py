"""The data module: the batch plan, shared out among ranks and accumulation passes."""

import signal
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Protocol

import lightning
import numpy as np
from torch.utils.data import DataLoader, Dataset

from asrkit.data.plan import BatchPlan, Step
from asrkit.train.shapes import Shape


class Examples(Protocol):
    def __call__(self, step: Step, share: slice) -> dict[str, Any]:
        """A batch of these of the step's items."""

    def widths(self, items: np.ndarray) -> list[tuple[int, int]]:
        """The most samples and labels in a batch of these items, for each way that it may be augmented."""


@dataclass
class Schedule:
    """Progress is the one integer `step`. To Lightning a whole run is one epoch."""

    steps: int
    steps_per_epoch: int
    validate_every: int
    step: int = 0

    @property
    def next_validation(self) -> int:
        return min((self.step // self.validate_every + 1) * self.validate_every, self.steps)

    @property
    def epochs_done(self) -> float:
        return self.step / self.steps_per_epoch


@dataclass
class Passes(Dataset[dict[str, Any]]):
    """Item i is this rank's batch for pass i % accumulate of step i // accumulate."""

    plan: BatchPlan
    examples: Examples
    accumulate: int
    rank: int
    ranks: int

    def __getitem__(self, index: int) -> dict[str, Any]:
        number, turn = divmod(index, self.accumulate)
        step, shares = self.plan.step(number), self.ranks * self.accumulate
        share = turn * self.ranks + self.rank
        batch = self.examples(step, slice(share, None, shares))
        # Summed over the shares, this gives the loss for each unit of the whole step's size.
        batch["scale"] = 0.0 if batch["empty"] else 1 / step.size
        batch["shape"] = Shape.of(batch)
        batch["step"] = number
        batch["seed"] = hash((self.plan.seed, number, share))
        return batch

    def shapes(self) -> dict[Shape, float]:
        """Shapes that hold the batches of any rank, and how many of an epoch's steps need each."""
        shapes: dict[Shape, float] = defaultdict(float)
        for items, rows in self.plan.buckets():
            widths = self.examples.widths(items)
            for count, steps in zip(*np.unique(rows, return_counts=True), strict=True):
                share = -(-int(count) // (self.ranks * self.accumulate))
                for samples, labels in widths:
                    shapes[Shape(share, samples, max(labels, 1))] += steps / len(widths)
        return shapes


def _outlive_signals(_: int) -> None:
    """A signal to the whole job must not take the workers before the checkpoint is written."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(signal, "alarm"):
        signal.signal(signal.SIGTERM, lambda *_: signal.alarm(60))


class Steps(lightning.LightningDataModule):
    def __init__(self, passes: Passes, schedule: Schedule, workers: int, pin_memory: bool) -> None:
        super().__init__()
        self.passes, self.schedule, self.workers, self.pin_memory = passes, schedule, workers, pin_memory

    def train_dataloader(self) -> DataLoader[dict[str, Any]]:
        accumulate = self.passes.accumulate
        return DataLoader(
            self.passes,
            batch_size=None,
            sampler=range(self.schedule.step * accumulate, self.schedule.steps * accumulate),
            collate_fn=dict,  # type: ignore[arg-type]
            num_workers=self.workers,
            pin_memory=self.pin_memory,
            worker_init_fn=_outlive_signals,
        )
