"""Time `asrkit lm train`, start-up included, beside KenLM's lmplz where that is on PATH.

TEXT is a sentence a line, and already normalised so that both tools count the same words.
"""

import argparse
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from asrkit.files import read_lines


def write_copies(source, copies, path):
    """Each copy respells all but the five commonest words, so that its n-grams are new ones."""
    sample = Counter(word for line in itertools.islice(read_lines(source), 10_000) for word in line.split())
    common = {word for word, _ in sample.most_common(5)}
    with path.open("w", encoding="utf-8") as file:
        file.writelines(read_lines(source))
        for mark in map(str, range(1, copies)):
            for line in read_lines(source):
                print(" ".join([word if word in common else word + mark for word in line.split()]), file=file)


def measure(name, command, arpa, folder):
    with (folder / "log").open("w") as log:
        start = time.perf_counter()
        process = subprocess.Popen([str(part) for part in command], stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
    if status:
        sys.exit((folder / "log").read_text())
    header = itertools.takewhile(str.strip, read_lines(arpa))
    counts = " / ".join(f"{int(line.split('=')[1]):,}" for line in header if "=" in line)
    megabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    print(f"| {name} | {seconds:.1f} | {usage.ru_utime + usage.ru_stime:.1f} | {megabytes:.0f} | {counts} |")
    arpa.unlink()
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", metavar="TEXT", type=Path)
    parser.add_argument("--order", default="4")
    parser.add_argument("--prune", nargs="+", default=["0", "0", "1"])
    parser.add_argument("--copies", type=int, default=1, help="grow the text and its n-grams this many times")
    parser.add_argument("--lmplz-memory", default="2G")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        text, arpa = folder / "text.txt", folder / "lm.arpa"
        write_copies(args.text, args.copies, text)
        options = ["--order", args.order, "--prune", *args.prune]
        print("| Tool | Seconds | CPU seconds | Peak MB | N-grams |\n" + "|---" * 5 + "|")
        command = [sys.executable, "-m", "asrkit", "lm", "train", text, "-o", arpa, *options]
        ours = measure("asrkit lm train", command, arpa, folder)
        if shutil.which("lmplz"):
            command = [
                "lmplz",
                "--text",
                text,
                "--arpa",
                arpa,
                "-S",
                args.lmplz_memory,
                "-T",
                folder,
                *options,
            ]
            print(f"\nasrkit is {measure('lmplz', command, arpa, folder) / ours:.1f}x as fast.")
        else:
            print("\nlmplz is not on PATH, so there is no ratio.")


if __name__ == "__main__":
    main()
