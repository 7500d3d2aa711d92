"""Live streams through the 46 M Conformer: one on one core, then many as a batch on all the threads.

    python scripts/bench/streaming.py [--audio SPEECH] [--streams 20 40] [--threads 2]

Its weights are random, and the blank is favoured so that it writes about as many tokens as speech has.
The times run from packets to updates: features, encoder, search, word times and endpoints.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
from conformer import DECODER, ENCODER, TOKENS, millions

import asrkit
from asrkit.data.audio import read_audio
from asrkit.models.model import Model
from asrkit.models.packed import pack_linears
from asrkit.text.normalize import Normalizer
from asrkit.text.tokenizers import build_tokenizer

RATE = 16000


@torch.no_grad()
def build(audio):
    torch.manual_seed(0)
    config = {
        "frontend": {"type": "log_mel"},
        "encoder": {"type": "conformer", **ENCODER, "history": 64},
        "heads": {"ctc": {"weight": 0.3}, "attention": {"weight": 0.7, **DECODER}},
    }
    tokenizer = build_tokenizer("word", [f"w{number}" for number in range(TOKENS - 1)])
    model, sample = Model(config, len(tokenizer)).eval(), torch.tensor(audio[: 5 * RATE])
    model.frontend.fit([sample])
    encoded = model.encode(sample[None], torch.tensor([len(sample)]), chunk=16)[0][0]
    output = model.ctc.output
    output.weight *= 30  # As sure of itself as a trained model.
    output.bias -= output(encoded).mean(0)
    output.weight[0] = 0
    output.bias[0] = output(encoded)[:, 1:].amax(1).quantile(0.8)
    pack_linears(model)
    return asrkit.Recognizer(model, Normalizer(), tokenizer)


def measure(group, audio, count, seconds, clock):
    """Each round's time, in which every stream gets a chunk's worth of audio, and the words a second."""
    size = group.chunk * group.hop
    streams, times, words = [group.open() for _ in range(count)], [], 0
    signals = {stream: np.resize(audio[i * RATE :], int(seconds * RATE)) for i, stream in enumerate(streams)}
    for at in range(0, int(seconds * RATE) + size, size):
        packets = {stream: x[at : at + size] if at < len(x) else None for stream, x in signals.items()}
        started = clock()
        updates = group.push(packets)
        times.append(clock() - started)
        words += sum(len(update.words) for each in updates.values() for update in each if update.final)
    return np.array(times), words / count / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--audio", default=Path(asrkit.__file__).parent / "demo" / "train-0.opus")
    parser.add_argument("--streams", type=int, nargs="+", default=[20, 40])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--chunk", type=float, default=0.64)
    parser.add_argument("--seconds", type=float, default=24, help="of each stream")
    parser.add_argument("--search", default="beam")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread of a busy machine")
    args = parser.parse_args()

    audio = read_audio(args.audio, RATE)
    recognizer, clock = build(audio), time.process_time if args.cpu_time else time.perf_counter
    group = recognizer.streams(args.chunk, search=args.search)
    print(f"{millions(recognizer.model):.0f} M weights, chunks of {args.chunk} s, search={args.search}")
    print("streams  threads  words/s  share of real time  slowest round")
    for count, threads in [(1, 1), *((count, args.threads) for count in args.streams)]:
        torch.set_num_threads(threads)
        measure(group, audio, count, 2, clock)
        times, words = measure(group, audio, count, args.seconds, clock)
        share = times.sum() / args.seconds
        print(f"{count:7}  {threads:7}  {words:7.1f}  {share:18.3f}  {times.max() * 1000:10.0f} ms")


if __name__ == "__main__":
    main()
