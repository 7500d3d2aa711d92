"""Time asrkit.ctc_loss against torch's log_softmax + ctc_loss, forward and backward.

Memory is the peak beyond the logits, so it includes their gradient. On the CPU it needs Linux.
"""

import argparse
import ctypes
import os
import re
import statistics
import time
from functools import partial
from pathlib import Path

import torch

import asrkit

# Batch, frames, labels, columns.
SHAPES = {
    "cpu": [(16, 112, 16, 4233), (16, 375, 60, 5000), (16, 375, 80, 500), (16, 750, 250, 32)],
    "cuda": [
        (64, 112, 16, 4233),
        (32, 375, 60, 5000),
        (128, 375, 60, 5000),
        (64, 375, 80, 500),
        (32, 750, 250, 32),
    ],
}


def torch_loss(logits, targets, input_lengths, target_lengths):
    log_probs = logits.float().log_softmax(-1).transpose(0, 1)
    return torch.nn.functional.ctc_loss(log_probs, targets, input_lengths, target_lengths, reduction="none")


def step(loss, logits, *rest):
    losses = loss(logits, *rest)
    (gradient,) = torch.autograd.grad(losses.sum(), logits)
    if logits.is_cuda:
        torch.cuda.synchronize()
    return losses.detach(), gradient


def resident(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def peak_megabytes(run, device):
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return (torch.cuda.max_memory_allocated() - before) / 1e6
    if not Path("/proc/self/clear_refs").exists():
        return float("nan")
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = resident("VmRSS")
    run()
    return (resident("VmHWM") - before) / 1e6


def milliseconds(run, clock, repeats):
    times = []
    for _ in range(repeats):
        start = clock()
        run()
        times.append(clock() - start)
    return statistics.median(times) * 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=SHAPES, default="cpu")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--cpu-time", action="store_true", help="count CPU time, for a busy machine")
    args = parser.parse_args()
    os.environ["ASRKIT_TRITON"] = "1"  # Without it, CUDA tensors would time torch against itself.
    clock = time.process_time if args.cpu_time else time.perf_counter
    torch.manual_seed(0)
    print(f"{args.device}, {torch.get_num_threads()} threads, torch {torch.__version__}\n")
    print("| B, T, U, V | logits | torch ms | asrkit ms | faster | torch MB | asrkit MB | smaller |")
    print("|---" * 8 + "|")
    for dtype in args.dtypes:
        for batch, frames, labels, columns in SHAPES[args.device]:
            with torch.device(args.device):
                logits = torch.randn(batch, frames, columns, dtype=getattr(torch, dtype), requires_grad=True)
                targets = torch.randint(1, columns, (batch, labels))
                inputs = logits, targets, torch.full((batch,), frames), torch.full((batch,), labels)
            runs = [partial(step, loss, *inputs) for loss in (torch_loss, asrkit.ctc_loss)]
            torch.testing.assert_close(*[run() for run in runs], rtol=1e-4, atol=2e-2)
            slow, fast = (milliseconds(run, clock, args.repeats) for run in runs)
            large, small = (peak_megabytes(run, args.device) for run in runs)
            print(
                f"| {batch}, {frames}, {labels}, {columns} | {dtype} | {slow:.2f} | {fast:.2f} "
                f"| {slow / fast:.1f}x | {large:.0f} | {small:.0f} | {large / max(small, 1):.1f}x |"
            )


if __name__ == "__main__":
    main()
