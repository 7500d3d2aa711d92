"""The data module: the batch plan, shared out among ranks and accumulation passes."""

import signal
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import lightning
from torch.utils.data import DataLoader, Dataset

from asrkit.data.plan import BatchPlan, Step

Examples = Callable[[Step, slice], dict[str, Any]]


@dataclass
class Schedule:
    """Progress is the one integer `step`. Lightning's epochs are the stretches between validations."""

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
        # Lightning and DDP average over the shares. This makes that a sum, over the whole step's size.
        batch["scale"] = 0.0 if batch["empty"] else shares / step.size
        batch["seed"] = hash((self.plan.seed, number, share))
        return batch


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
            sampler=range(self.schedule.step * accumulate, self.schedule.next_validation * accumulate),
            collate_fn=dict,  # type: ignore[arg-type]
            num_workers=self.workers,
            pin_memory=self.pin_memory,
            worker_init_fn=_outlive_signals,
        )
