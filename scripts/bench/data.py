"""How fast corpora are probed, loaded and read, each beside the plain way of doing it.

python scripts/bench/data.py [--lines 5000000] [--files 4000] [--opus FOLDER]
"""

import argparse
import contextlib
import io
import json
import multiprocessing
import os
import resource
import tempfile
import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path

import numpy as np
import soundfile

from asrkit.cli.main import main as asrkit
from asrkit.data.audio import find_audio, probe, read_utterance
from asrkit.data.cache import AudioCache
from asrkit.data.corpus import Utterance
from asrkit.data.importers import load_corpus

PEER_LINES = 500_000  # Python objects need several GB for the whole manifest.


def timed(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def show(name: str, ours: str, peer: str = "", ratio: float | None = None) -> None:
    print(f"{name:<34}{ours:<28}{peer:<48}{f'{ratio:.1f}x' if ratio else ''}", flush=True)


def synthetic(seconds: float, rate: int) -> np.ndarray:
    time = np.arange(int(seconds * rate)) / rate
    return 0.3 * np.sin(900 * time + 40 * np.sin(9 * time)) + np.random.default_rng(0).normal(
        0, 0.02, len(time)
    )


def bench_prepare(folder: Path, count: int) -> None:
    folder.mkdir()
    signal = synthetic(2, 16000)
    for n in range(count):
        soundfile.write(folder / f"{n}.wav", signal[n % 16000 :], 16000)
        (folder / f"{n}.txt").write_text(f"sentence number {n}")
    files = find_audio(folder)
    ours, peer = timed(lambda: list(map(probe, files))), timed(lambda: list(map(soundfile.info, files)))
    show(
        "probe WAV",
        f"{count / ours:,.0f} files/s",
        f"soundfile.info: {count / peer:,.0f} files/s",
        peer / ours,
    )
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        whole = timed(lambda: asrkit(["prepare", str(folder), "-o", f"{folder}.jsonl"]))
    show("prepare, with its report", f"{count / whole:,.0f} files/s")


def peak_gb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def bench_manifest(path: Path, lines: int) -> None:
    with path.open("w") as file:
        for n in range(lines):
            key, text = f"{n // 500:05}-{n:08}", f"{n:08} {'the quick brown fox jumps over a lazy dog ' * 3}"
            file.write(
                f'{{"id": "{key}", "audio": "wav/{key[:5]}/{key}.flac", "text": "{text[:99]}s", '
                f'"duration": {2 + n % 1300 / 100:.2f}, "speaker": "{key[:5]}"}}\n'
            )
    start = time.process_time()
    corpus = load_corpus(path)
    ours, memory = time.process_time() - start, peak_gb()
    rows = np.random.default_rng(0).integers(0, lines, 20_000).tolist()
    lookup, fingerprint = timed(lambda: [corpus[row] for row in rows]), timed(corpus.fingerprint)
    with path.open() as file:
        peer = timed(lambda: list(map(json.loads, islice(file, PEER_LINES)))) * max(lines / PEER_LINES, 1)
    show(
        f"load {lines:,} lines",
        f"{ours:.1f} s, peak {memory:.2f} GB",
        f"json.loads, unchecked, scaled up: {peer:.1f} s",
        peer / ours,
    )
    show("one utterance, at random", f"{lookup / len(rows) * 1e6:.0f} us")
    show("fingerprint", f"{fingerprint:.1f} s")


def bench_cache(name: str, files: list[Path]) -> None:
    utterances = [Utterance("", str(file), "") for file in files]
    seconds, cache = sum(probe(file).duration for file in files), AudioCache(16000, 2)
    direct = timed(lambda: sum(len(read_utterance(u, 16000)) for u in utterances))
    cold, warm = (timed(lambda: sum(len(cache.read(u)) for u in utterances)) for _ in range(2))
    peer = f"no cache: {seconds / direct:,.0f}x; first epoch: {seconds / cold:,.0f}x"
    show(f"cached {name}", f"{seconds / warm:,.0f}x real time", peer, direct / warm)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, default=5_000_000)
    parser.add_argument("--files", type=int, default=4000)
    parser.add_argument("--opus", type=Path, help="a folder of real Opus speech, in place of synthetic")
    args = parser.parse_args()
    show("CPU time", "asrkit", "peer")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        os.environ["ASRKIT_CACHE"] = str(scratch / "cache")
        # A process of its own, so that its peak memory is the manifest's alone.
        child = multiprocessing.get_context("spawn").Process(
            target=bench_manifest, args=(scratch / "big.jsonl", args.lines)
        )
        child.start()
        child.join()
        bench_prepare(scratch / "wav", args.files)
        for codec, rate, options in (
            ("opus", 16000, {"format": "OGG", "subtype": "OPUS"}),
            ("mp3", 44100, {}),
            ("flac", 16000, {}),
        ):
            files = [scratch / f"{n}.{codec}" for n in range(100)]
            soundfile.write(files[0], synthetic(10, rate), rate, **options)
            for file in files[1:]:
                file.write_bytes(files[0].read_bytes())
            bench_cache(
                f"{codec}, {rate} Hz", find_audio(args.opus)[:100] if args.opus and codec == "opus" else files
            )


if __name__ == "__main__":
    main()
