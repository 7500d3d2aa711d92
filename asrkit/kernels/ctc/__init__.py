"""The CTC loss, straight from logits."""

from collections.abc import Sequence
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from asrkit.errors import UserError
from asrkit.kernels import use_triton


def ctc_loss(
    logits: Tensor,
    targets: Tensor | Sequence[Sequence[int]],
    input_lengths: Tensor | Sequence[int],
    target_lengths: Tensor | Sequence[int],
    blank: int = 0,
) -> Tensor:
    """Each utterance's negative log likelihood [B], from logits [B, T, V] and padded targets [B, U].

    The softmax is part of the loss; log probabilities work too. Padding may hold anything. The result
    is float32, or float64 for such logits. A target that its frames cannot spell has an infinite loss,
    and a NaN gradient unless the caller gives that loss no weight.
    """
    if not isinstance(logits, Tensor) or logits.ndim != 3 or not logits.is_floating_point():
        raise UserError("ctc_loss: logits must be a floating-point tensor of shape [batch, frames, columns]")
    batch, frames, columns = logits.shape
    if not -columns <= blank < columns:
        raise UserError(f"ctc_loss: blank={blank} is outside the {columns} columns of the logits")
    blank %= columns
    integers = [
        _integers("targets", targets, 2, batch),
        _integers("input_lengths", input_lengths, 1, batch),
        _integers("target_lengths", target_lengths, 1, batch),
    ]
    kernels = _kernels(logits)
    # Looking at values that are on the GPU would stall it, so the Triton kernels guard themselves.
    if not (kernels and logits.is_cuda and any(values.is_cuda for values in integers)):
        _check_values(integers, frames, columns, blank)
    targets, input_lengths, target_lengths = (values.to(logits.device) for values in integers)

    if kernels is None:
        log_probs = logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))
        return torch.nn.functional.ctc_loss(
            log_probs.transpose(0, 1), targets, input_lengths, target_lengths, blank, reduction="none"
        )
    if logits.is_cpu and logits.dtype not in (torch.bfloat16, torch.float64):  # Numba has no float16.
        logits = logits.float()
    needs_gradient = logits.requires_grad and torch.is_grad_enabled()
    inputs = logits.contiguous(), targets, input_lengths, target_lengths
    return _Loss.apply(*inputs, blank, kernels, needs_gradient)


def _kernels(logits: Tensor) -> ModuleType | None:
    """The module with `forward` and `backward` for these logits, or None where torch's loss serves."""
    if logits.is_cpu:
        return import_module("asrkit.kernels.ctc.cpu")
    if logits.is_cuda and use_triton() and logits.dtype != torch.float64:
        return import_module("asrkit.kernels.ctc.cuda")
    return None


def _integers(name: str, values: Any, ndim: int, batch: int) -> Tensor:
    wanted = f"ctc_loss: {name} must be integers of shape [{batch}{', labels' * (ndim - 1)}]"
    try:
        values = torch.as_tensor(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UserError(f"{wanted}: {error}") from None
    if values.ndim != ndim or len(values) != batch or (values.is_floating_point() and values.numel()):
        raise UserError(f"{wanted}, not {values.dtype} of shape {list(values.shape)}")
    return values.long().contiguous()


def _check_values(integers: list[Tensor], frames: int, columns: int, blank: int) -> None:
    # In NumPy, because these arrays are too small to be worth waking torch's threads.
    labels, heard, spelled = (tensor.cpu().numpy() for tensor in integers)
    for name, lengths, most in ("input_lengths", heard, frames), ("target_lengths", spelled, labels.shape[1]):
        for row in ((lengths < 0) | (lengths > most)).nonzero()[0]:
            raise UserError(f"ctc_loss: {name}[{row}] is {lengths[row]}, outside 0 to {most}")
    rows, places = ((labels < 0) | (labels >= columns) | (labels == blank)).nonzero()
    for bad in (places < spelled[rows]).nonzero()[0]:
        row, place = rows[bad], places[bad]
        raise UserError(
            f"ctc_loss: targets[{row}, {place}] is {labels[row, place]}, but a label is one of the "
            f"{columns} columns other than the blank ({blank})"
        )


class _Loss(torch.autograd.Function):
    """The gradient is the softmax less each label's occupancy: its posterior probability at a frame."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        targets: Tensor,
        input_lengths: Tensor,
        target_lengths: Tensor,
        blank: int,
        kernels: ModuleType,
        needs_gradient: bool,
    ) -> Tensor:
        inputs = logits, targets, input_lengths, target_lengths
        losses, *saved = kernels.forward(*inputs, blank, needs_gradient)
        ctx.save_for_backward(losses, *inputs, *saved)
        ctx.blank, ctx.kernels = blank, kernels
        return losses

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:
        losses, *saved = ctx.saved_tensors
        weights = torch.where(losses.isfinite() | (weights == 0), weights, torch.nan)
        return ctx.kernels.backward(weights, *saved, ctx.blank), *[None] * 6
