"""Working with the other processes of a run."""

import atexit
from typing import Any

import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from torch import nn


def gathered(value: Any) -> list[Any]:
    """Every rank's value."""
    if not dist.is_initialized():
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def take_first_ranks_weights(model: nn.Module) -> None:
    for value in model.state_dict().values() if dist.is_initialized() else ():
        shared = value.contiguous()
        dist.broadcast(shared, 0)
        value.copy_(shared)


@atexit.register
def _leave_group() -> None:
    """A backend thread that outlives Python aborts its rank, and the launcher then ends the others."""
    if dist.is_initialized():
        dist.destroy_process_group()


class Ranks(DDPStrategy):
    """Lightning starts the processes, and the step sums their gradients: no graph can hold DDP's hooks."""

    def configure_ddp(self) -> None:
        assert self.model is not None
        take_first_ranks_weights(self.model)
