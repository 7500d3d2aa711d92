"""Running Lightning over a batch plan, to the averaged weights."""

import logging
import math
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from torch import nn

from asrkit.data.plan import BatchPlan
from asrkit.errors import UserError
from asrkit.models.hardware import has_fast_bfloat16, tune_process_for_training
from asrkit.train.checkpoints import Checkpoints, average
from asrkit.train.module import Trainee, Validate
from asrkit.train.ranks import Ranks, gathered, take_first_ranks_weights
from asrkit.train.steps import Examples, Passes, Schedule, Steps

log = logging.getLogger(__name__)

_MOST_VALIDATIONS = 100


def _launched_layout() -> tuple[int | str, int]:
    """The devices on each node and the number of nodes, as torchrun or SLURM started them."""
    env = os.environ
    if "LOCAL_WORLD_SIZE" in env:
        return int(env["LOCAL_WORLD_SIZE"]), int(env["WORLD_SIZE"]) // int(env["LOCAL_WORLD_SIZE"])
    if int(env.get("SLURM_NTASKS", 1)) > 1:
        return int(env["SLURM_NTASKS"]) // int(env["SLURM_NNODES"]), int(env["SLURM_NNODES"])
    return "auto", 1


def make_trainer(settings: Mapping[str, Any]) -> lightning.Trainer:
    """From the `trainer` settings. It is made first, because it knows this process's rank."""
    tune_process_for_training()
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    logging.getLogger("lightning.fabric").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    # `fit` applies these three itself, once the batch plan is known.
    later = ("max_epochs", "max_steps", "accumulate_grad_batches")
    options = {name: value for name, value in settings.items() if name not in later}
    if options["accelerator"] == "auto":
        options["accelerator"] = "cuda" if torch.cuda.is_available() else "cpu"
    for name, value in zip(("devices", "num_nodes"), _launched_layout(), strict=True):
        options[name] = value if options[name] == "auto" else options[name]
    if options["precision"] == "auto":
        device = torch.device("cpu" if options["accelerator"] == "cpu" else "cuda")
        usable = device.type == "cpu" or torch.cuda.is_available()
        options["precision"] = "bf16-mixed" if usable and has_fast_bfloat16(device) else "32-true"
    fixed: Any = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "use_distributed_sampler": False,
        "max_epochs": 1,
    }
    try:
        trainer = lightning.Trainer(**fixed, **options)
        if isinstance(trainer.strategy, DDPStrategy):
            trainer = lightning.Trainer(**fixed, **{**options, "strategy": Ranks()})
        elif not isinstance(trainer.strategy, SingleDeviceStrategy):
            raise ValueError("the only strategy for several devices is ddp")
    except Exception as error:
        raise UserError(f"the trainer settings are not usable: {error}") from None
    return trainer


def fit(
    trainer: lightning.Trainer,
    model: nn.Module,
    plan: BatchPlan,
    examples: Examples,
    validate: Validate,
    settings: Mapping[str, Any],
) -> float:
    """Train, or go on training. On rank 0, `model` ends with the weights to publish. Returns their error."""
    run_dir, per_epoch = Path(settings["run_dir"]), plan.steps_per_epoch
    steps = settings["trainer"]["max_steps"] or max(1, round(settings["trainer"]["max_epochs"] * per_epoch))
    every = per_epoch * math.ceil(steps / per_epoch / _MOST_VALIDATIONS)
    schedule = Schedule(steps, per_epoch, every)
    checkpoints = Checkpoints(run_dir / "checkpoints", settings["checkpoint"]["average"])
    accumulate, device = settings["trainer"]["accumulate_grad_batches"], trainer.strategy.root_device
    passes = Passes(plan, examples, accumulate, trainer.global_rank, trainer.world_size)
    trainee = Trainee(model, settings, passes, schedule, checkpoints, validate)
    if schedule.step:
        log.info(f"resuming after step {schedule.step} of {schedule.steps}")
    # A resumed run logs beside the earlier part, not over it.
    version = f"from-step-{schedule.step}"
    trainer.loggers = [
        CSVLogger(run_dir, "logs", version),
        TensorBoardLogger(run_dir, "logs", version, default_hp_metric=False),
    ]
    # Even with no step left, for this starts the other ranks, which have their shares of the dev sets.
    with trainee.progress.shown():
        trainer.fit(
            trainee, datamodule=Steps(passes, schedule, settings["data"]["workers"], device.type == "cuda")
        )
    gathered(None)  # Rank 0 has written the last checkpoint.
    return _choose_weights(model.to(device).eval(), checkpoints, validate, trainer.is_global_zero)


def _choose_weights(model: nn.Module, checkpoints: Checkpoints, validate: Validate, leads: bool) -> float:
    """The average of the best checkpoints, unless the dev set prefers the single best."""
    steps = checkpoints.best_steps()
    if leads:
        model.load_state_dict(average(map(checkpoints.weights, steps)))
    single = dict(checkpoints.history)[steps[0]]
    if len(steps) == 1:
        return single
    take_first_ranks_weights(model)
    averaged = validate(1.0)["error"]
    if leads and single < averaged:
        model.load_state_dict(checkpoints.weights(steps[0]))
    log.info(
        f"dev error is {averaged:.4f} for the average of the best {len(steps)} checkpoints and {single:.4f} "
        f"for step {steps[0]} alone; keeping the {'latter' if single < averaged else 'average'}"
    )
    return min(single, averaged)
