"""What the machine offers."""

import ctypes
import os
import platform

import torch

from asrkit.errors import UserError


def choose_device(name: str | torch.device | None = None) -> torch.device:
    if name is None or name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"device '{name}' cannot be used: {str(error).splitlines()[0]}") from None


def tune_process_for_training() -> None:
    """Two defaults that together cost a CPU step about a third of its time."""
    # oneDNN compiles a kernel for each shape, and by default forgets them faster than an epoch repeats them.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "8192")
    if platform.libc_ver()[0] == "glibc":
        # Keep freed tensors' memory, or the next step must fault every page in again.
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)
        ctypes.CDLL(None).mallopt(trim_threshold, 1 << 30)


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether bfloat16 has instructions of its own here. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
