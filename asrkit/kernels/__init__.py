"""Compiled recurrences, a folder each."""

import os


def use_triton() -> bool:
    """Whether CUDA tensors take the Triton kernels, which have so far run only in Triton's interpreter."""
    return os.environ.get("ASRKIT_TRITON") == "1"
