"""The one LightningModule."""

import logging
import math
import signal
import sys
from collections.abc import Callable, Mapping
from time import monotonic
from typing import Any

import lightning
import torch
from torch import Tensor, nn

from asrkit.errors import UserError
from asrkit.kernels import use_triton
from asrkit.train.checkpoints import Checkpoints
from asrkit.train.graphs import GraphedStepper
from asrkit.train.memory import fit_memory
from asrkit.train.optim import Optimizer, learning_rate
from asrkit.train.progress import Progress
from asrkit.train.ranks import gathered
from asrkit.train.stepper import Stepper
from asrkit.train.steps import Passes, Schedule

log = logging.getLogger(__name__)

BAD_STEPS_IN_A_ROW = 5
_POLL_STEPS = 5  # How often several ranks ask each other whether to stop or save.
_AUTOCAST = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}

# Given the share of the run that is done, scores the model on the dev sets, together with the other ranks.
# The figure named "error" ranks checkpoints.
Validate = Callable[[float], dict[str, float]]


def _on_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


class Trainee(lightning.LightningModule):
    """All that happens between steps. The host waits for the device only to log, validate, save or poll."""

    def __init__(
        self,
        model: nn.Module,
        settings: Mapping[str, Any],
        passes: Passes,
        schedule: Schedule,
        checkpoints: Checkpoints,
        validate: Validate,
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.model, self.settings, self.passes, self.schedule = model, settings, passes, schedule
        self.checkpoints, self.validate = checkpoints, validate
        self.progress = Progress(schedule)
        self.bad_steps = 0
        self._earlier_seconds = 0.0  # Of the launches before this one.
        self._resumed = checkpoints.resume()
        if self._resumed:
            model.load_state_dict(self._resumed["state_dict"])
            schedule.step, self.bad_steps = self._resumed["step"], self._resumed["bad_steps"]
            self._earlier_seconds = self._resumed.get("seconds", 0.0)
        self._norms: list[Tensor] = []  # Of the steps that the guard has yet to look at.
        self._latest: dict[str, float] = {}
        self._skipped: set[str] = set()
        self._signal = 0

    def configure_optimizers(self) -> Optimizer:
        optim = self.settings["optim"]
        self.optimizer = Optimizer(self.model, optim["name"] == "muon", optim["weight_decay"], optim["clip"])
        if self._resumed:
            # The groups' settings come from this run's, which are those of the first launch.
            groups = self.optimizer.state_dict()["param_groups"]
            self.optimizer.load_state_dict({**self._resumed["optimizer"], "param_groups": groups})
            self._resumed = None
        return self.optimizer

    def on_fit_start(self) -> None:
        if len(set(gathered(self.schedule.step))) > 1:
            raise UserError(
                "the ranks found different checkpoints: run_dir must be on a disk that all nodes share"
            )
        gpu = _on_gpu(self.device)
        kind = GraphedStepper if gpu and use_triton() else Stepper
        self.stepper = kind(self.model.train(), self.optimizer, _AUTOCAST.get(self.trainer.precision))
        if gpu and self.schedule.step < self.schedule.steps:
            fit_memory(self.stepper, self.passes, self.schedule.steps - self.schedule.step)

    def on_train_start(self) -> None:
        # After Lightning's own, which would stop without a checkpoint.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._note_signal)
        # Lightning's poll for that signal would wait for the GPU before every pass.
        self.trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]
        self._began = self._saved_at = monotonic()

    @property
    def _seconds(self) -> float:
        return self._earlier_seconds + monotonic() - self._began

    def on_train_end(self) -> None:
        del self.stepper

    def _note_signal(self, number: int, _: object) -> None:
        self._signal = number

    def training_step(self, batch: dict[str, Any], index: int) -> None:
        for message in batch["skipped"]:
            if message not in self._skipped:
                log.warning(f"skipped: {message}")
            self._skipped.add(message)
        # Lightning's autocast would also cover the backward pass and the update.
        with torch.autocast(self.device.type, enabled=False):
            self.stepper.add(batch)
            if (index + 1) % self.passes.accumulate == 0:
                at, optim = self.schedule, self.settings["optim"]
                self._norms.append(
                    self.stepper.update(learning_rate(at.step, at.steps, optim["lr"], optim["warmup"]))
                )

    def on_train_batch_end(self, outputs: Any, batch: Any, index: int) -> None:
        if (index + 1) % self.passes.accumulate:
            return
        at_validation = self.schedule.step + 1 == self.schedule.next_validation
        self.schedule.step += 1
        if at_validation or self.schedule.step % self.settings["trainer"]["log_every_n_steps"] == 0:
            self._guard()
            self._log_losses()
        self.progress.update(self._latest)
        if at_validation:
            self._validate()
        # A validation has its checkpoint after it, so that a resumed run never misses one.
        stop, overdue = self._poll(at_validation)
        if at_validation or stop or overdue:
            self._guard()
            self._save()
        if stop:
            log.info(f"stopped after step {self.schedule.step}; the same command goes on from there")
            gathered(None)  # No rank leaves before the checkpoint is written.
            sys.exit(128 + stop)

    def _guard(self) -> None:
        """The optimiser has skipped the bad steps already. All ranks see the same norms."""
        norms, self._norms = torch.stack(self._norms).tolist() if self._norms else [], []
        for step, norm in enumerate(norms, self.schedule.step - len(norms) + 1):
            self.bad_steps = 0 if math.isfinite(norm) else self.bad_steps + 1
            if self.bad_steps:
                log.warning(f"step {step} had a gradient that is not finite, and changed nothing")
            if self.bad_steps >= BAD_STEPS_IN_A_ROW:
                raise UserError(
                    f"{self.bad_steps} steps in a row had gradients that are not finite. "
                    "Try a lower optim.lr, or trainer.precision=32-true."
                )

    def _poll(self, at_validation: bool) -> tuple[int, bool]:
        """Any rank's signal to stop, and whether a checkpoint is due."""
        if self.trainer.world_size > 1 and not at_validation and self.schedule.step % _POLL_STEPS:
            return 0, False
        overdue = monotonic() - self._saved_at > 60 * self.settings["checkpoint"]["minutes"]
        return max(gathered((self._signal, overdue)))

    def _log_losses(self) -> None:
        self._latest = {f"{name} loss": value for name, value in self.stepper.losses().items()}
        optimizer = {"learning rate": float(self.optimizer.lr), "gradient norm": float(self.optimizer.norm)}
        self._record({f"train/{name}": value for name, value in {**self._latest, **optimizer}.items()})

    def _record(self, metrics: Mapping[str, float]) -> None:
        named = {name.replace(" ", "_"): value for name, value in metrics.items()}
        clock = {"epoch": self.schedule.epochs_done, "seconds": round(self._seconds, 1)}
        for logger in self.loggers:
            logger.log_metrics(clock | named, self.schedule.step)

    def _validate(self) -> None:
        self.model.eval()
        metrics = self.validate(self.schedule.step / self.schedule.steps)
        self.model.train()
        self.checkpoints.history.append((self.schedule.step, metrics.pop("error")))
        self._record(metrics)
        self.progress.report(self._latest, metrics)

    def _save(self) -> None:
        if self.trainer.is_global_zero:
            rest = {
                "optimizer": self.optimizer.state_dict(),
                "bad_steps": self.bad_steps,
                "seconds": self._seconds,
            }
            self.checkpoints.save(self.schedule.step, self.model.state_dict(), rest)
            for logger in self.loggers:
                logger.save()
        self._saved_at = monotonic()
