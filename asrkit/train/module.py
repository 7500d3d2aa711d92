"""The one LightningModule."""

import logging
import math
import signal
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping
from time import monotonic
from typing import Any

import lightning
import torch
import torch.distributed as dist
from torch import Tensor, nn

from asrkit.errors import UserError
from asrkit.train.checkpoints import Checkpoints
from asrkit.train.optim import Optimizer, learning_rate
from asrkit.train.progress import Progress
from asrkit.train.steps import Schedule

log = logging.getLogger(__name__)

BAD_STEPS_IN_A_ROW = 5
_POLL_STEPS = 5  # How often several ranks ask each other whether to stop.

# Given the share of the run that is done, scores the model on the dev sets, together with the other ranks.
# The figure named "error" ranks checkpoints.
Validate = Callable[[float], dict[str, float]]


def gathered(value: Any) -> list[Any]:
    """Every rank's value."""
    if not dist.is_initialized():
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


class Trainee(lightning.LightningModule):
    """Trains any model that has `weights` and maps a batch to {name: (summed loss, count)}."""

    def __init__(
        self,
        model: nn.Module,
        settings: Mapping[str, Any],
        schedule: Schedule,
        checkpoints: Checkpoints,
        validate: Validate,
    ) -> None:
        super().__init__()
        self.model: Any = model
        self.settings, self.schedule, self.checkpoints, self.validate = (
            settings,
            schedule,
            checkpoints,
            validate,
        )
        self.progress = Progress(schedule)
        self.bad_steps = 0
        self._resumed = checkpoints.resume()
        if self._resumed:
            model.load_state_dict(self._resumed["state_dict"])
            schedule.step, self.bad_steps = self._resumed["step"], self._resumed["bad_steps"]
        self._losses: dict[str, Any] = defaultdict(float)  # Name -> [sum, count] since the last log.
        self._latest: dict[str, float] = {}
        self._skipped: set[str] = set()
        self._signal = 0

    def configure_optimizers(self) -> Optimizer:
        optim = self.settings["optim"]
        self.optimizer = Optimizer(self.model, optim["name"] == "muon", optim["weight_decay"], optim["clip"])
        if self._resumed:
            self.optimizer.load_state_dict(self._resumed["optimizer"])
            self._resumed = None
        return self.optimizer

    def on_train_start(self) -> None:
        if len(set(gathered(self.schedule.step))) > 1:
            raise UserError(
                "the ranks found different checkpoints: run_dir must be on a disk that all nodes share"
            )
        # After Lightning's own, which would stop without a checkpoint.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._note_signal)
        self._saved_at, self._buffers_before = monotonic(), self._copy_buffers()
        self.model.train()

    def _note_signal(self, number: int, _: object) -> None:
        self._signal = number

    def _copy_buffers(self) -> list[tuple[Tensor, Tensor]]:
        """Only a user's own encoder can have buffers that a forward pass changes, such as BatchNorm's."""
        foreign = [
            module for module in self.model.modules() if not type(module).__module__.startswith("asrkit.")
        ]
        return [(buffer, buffer.clone()) for module in foreign for buffer in module.buffers(recurse=False)]

    def training_step(self, batch: dict[str, Any], _: int) -> Tensor:
        # Seeded by the step, so that a checkpoint needs no generator state.
        cuda = self.device.type == "cuda"
        (torch.cuda.default_generators[self.device.index] if cuda else torch.default_generator).manual_seed(
            batch["seed"]
        )
        for message in batch["skipped"]:
            if message not in self._skipped:
                log.warning(f"skipped: {message}")
            self._skipped.add(message)
        losses = self.model(batch)
        for name, (total, count) in losses.items():
            self._losses[name] += torch.stack([total.detach().float(), count.float()]) * (not batch["empty"])
        return sum(self.model.weights[name] * total for name, (total, _) in losses.items()) * batch["scale"]

    def on_train_batch_start(self, batch: Any, index: int) -> None:
        optim = self.settings["optim"]
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate(self.schedule.step, self.schedule.steps, optim["lr"], optim["warmup"])

    def on_train_batch_end(self, outputs: Any, batch: Any, index: int) -> None:
        if (index + 1) % self.trainer.accumulate_grad_batches:
            return
        self._guard()
        at_validation = self.schedule.step + 1 == self.schedule.next_validation
        self.schedule.step += 1
        if at_validation or self.schedule.step % self.trainer.log_every_n_steps == 0:
            self._log_losses()
        self.progress.update(self._latest)
        if at_validation:
            self._validate()
        # A validation has its checkpoint after it, so that a resumed run never misses one.
        stop = self._stop_signal(at_validation)
        if (
            at_validation
            or stop
            or monotonic() - self._saved_at > 60 * self.settings["checkpoint"]["minutes"]
        ):
            self._save()
        if stop:
            log.info(f"stopped after step {self.schedule.step}; the same command goes on from there")
            gathered(None)  # No rank leaves before the checkpoint is written.
            sys.exit(128 + stop)

    def _guard(self) -> None:
        if math.isfinite(self.optimizer.norm):
            self.bad_steps, self._buffers_before = 0, [(b, b.clone()) for b, _ in self._buffers_before]
            return
        for buffer, before in self._buffers_before:
            buffer.copy_(before)
        self._losses.clear()
        self.bad_steps += 1
        log.warning(f"step {self.schedule.step + 1} had a gradient that is not finite, and changed nothing")
        if self.bad_steps >= BAD_STEPS_IN_A_ROW:
            raise UserError(
                f"{self.bad_steps} steps in a row had gradients that are not finite. "
                "Try a lower optim.lr, or trainer.precision=32-true."
            )

    def _stop_signal(self, at_validation: bool) -> int:
        if self.trainer.world_size == 1:
            return self._signal
        return max(gathered(self._signal)) if at_validation or self.schedule.step % _POLL_STEPS == 0 else 0

    def _log_losses(self) -> None:
        self._latest = {
            f"{name} loss": float(total / count.clamp(min=1)) for name, (total, count) in self._losses.items()
        }
        self._losses.clear()
        optimizer = {
            "learning rate": self.optimizer.param_groups[0]["lr"],
            "gradient norm": self.optimizer.norm,
        }
        self._record({f"train/{name}": value for name, value in {**self._latest, **optimizer}.items()})

    def _record(self, metrics: Mapping[str, float]) -> None:
        named = {name.replace(" ", "_"): value for name, value in metrics.items()}
        for logger in self.loggers:
            logger.log_metrics({"epoch": self.schedule.epochs_done, **named}, self.schedule.step)

    def _validate(self) -> None:
        self.model.eval()
        metrics = self.validate(self.schedule.step / self.schedule.steps)
        self.model.train()
        self.checkpoints.history.append((self.schedule.step, metrics.pop("error")))
        self._record(metrics)
        self.progress.report(self._latest, metrics)

    def _save(self) -> None:
        if self.trainer.is_global_zero:
            rest = {"optimizer": self.optimizer.state_dict(), "bad_steps": self.bad_steps}
            self.checkpoints.save(self.schedule.step, self.model.state_dict(), rest)
            for logger in self.loggers:
                logger.save()
        self._saved_at = monotonic()
