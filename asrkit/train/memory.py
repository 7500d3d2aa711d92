"""Trying the largest batches before the first step, so that no run dies of memory hours in."""

import gc
import logging
import math
from collections.abc import Callable
from functools import partial

import torch

from asrkit.errors import UserError
from asrkit.train.ranks import gathered
from asrkit.train.stepper import Stepper
from asrkit.train.steps import Passes

log = logging.getLogger(__name__)

_SPARE = 0.1  # The share of a GPU's memory that is left for validation and fragmentation.


def _fits(prepare: Callable[[], None], device: torch.device) -> bool:
    total = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0
    try:
        _held_back = torch.empty(int(_SPARE * total), dtype=torch.uint8, device=device)
        prepare()
    except torch.OutOfMemoryError:
        return False
    return True


def fit_memory(stepper: Stepper, passes: Passes, steps: int) -> None:
    """Prepare the stepper, raising `passes.accumulate` until every batch fits on every rank."""
    asked, example = passes.accumulate, passes[0]
    while True:
        shapes = passes.shapes()
        fits = _fits(partial(stepper.prepare, shapes, example, steps * passes.accumulate), stepper.device)
        gc.collect()
        torch.cuda.empty_cache()
        if all(gathered(fits)):
            break
        stepper.release()
        if all(shape.rows == 1 for shape in shapes):
            raise UserError(
                "even one utterance at a time does not fit in the GPU's memory. "
                "Use a smaller model or a lower data.max_seconds, or end what else runs on the GPU."
            )
        passes.accumulate = math.ceil(1.4 * passes.accumulate)
    if passes.accumulate != asked:
        log.info(
            f"raised trainer.accumulate_grad_batches from {asked} to {passes.accumulate} to fit in memory"
        )
