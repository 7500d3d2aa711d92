"""How soon a model trained from scratch reaches a greedy CER on the dev set. It needs a GPU to get there.

    python scripts/bench/time_to_cer.py LibriSpeech/train-clean-5 DEV [--epochs 12] [KEY=VALUE ...]

The target is what ESPnet's Conformer reached on train-clean-5 with InterCTC, after 350 s of steps on an
H100. That run is not repeated here. The learning rate falls to zero over --epochs, so try several.
"""

import argparse
import time


def main():
    launched = time.perf_counter()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("train")
    parser.add_argument("dev")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--cer", type=float, default=23.6)
    args = parser.parse_intermixed_args()
    from timed_run import TimedRun  # Imports are part of the start-up.

    data = [f"data.train={args.train}", f"data.dev={args.dev}", f"trainer.max_epochs={args.epochs}"]
    run = TimedRun([*data, *args.overrides], args.device)
    run.run()
    print(f"Start-up took {run.started - launched:.1f} s, from an empty cache.\n")
    print("| step | seconds of steps | with validation and checkpoints | CER |\n|---|---|---|---|")
    training, reached = 0.0, None
    for step, taken, at, error in run.stretches:
        training += taken
        print(f"| {step} | {training:.1f} | {at - run.started:.1f} | {100 * error:.1f} |")
        reached = reached or (100 * error <= args.cer and training)
    print(
        f"\nCER {args.cer} was " + (f"reached after {reached:.1f} s of steps." if reached else "not reached.")
    )


if __name__ == "__main__":
    main()
