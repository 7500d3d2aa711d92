"""wav2vec2 and Whisper against transformers' pipeline: speed, WER, and how many texts are the same.

    python scripts/bench/pretrained.py LibriSpeech/test-clean [--model openai/whisper-tiny] [--bfloat16]

Both sides get decoded audio and run with their defaults, after one short call to warm up. asrkit's time
includes word times.
"""

import argparse
import time

import transformers
from emissions import spread

import asrkit
from asrkit.data.audio import read_utterance
from asrkit.data.importers import load_corpus
from asrkit.text.normalize import Normalizer
from asrkit.text.scoring import score

RATE = 16000


def pipeline(name, device):
    recognise = transformers.pipeline("automatic-speech-recognition", name, device=device)
    # The pipeline would give Whisper a beam of five. Greedy is faster, and is what asrkit does.
    options = {"generate_kwargs": {"num_beams": 1}} if recognise.model.config.is_encoder_decoder else {}
    return lambda waveforms: [" ".join(each["text"].split()) for each in recognise(waveforms, **options)]


def ours(name, device, dtype=None, alone=False):
    recognizer = asrkit.load(name, device, dtype=dtype)

    def recognise(waveforms):
        batches = recognizer.encode(waveforms, batch_seconds=1 if alone else None)
        return [each.text for each in recognizer.decode(batches, recognizer.options())]

    return recognise


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus")
    parser.add_argument("--model", default="facebook/wav2vec2-base-960h")
    parser.add_argument("--limit", type=int, default=30, help="utterances, spread over the corpus")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--bfloat16", action="store_true", help="also run in bfloat16")
    parser.add_argument("--alone", action="store_true", help="also run one utterance at a time")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, with one thread")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    clock = time.process_time if args.cpu_time else time.perf_counter

    corpus = load_corpus(args.corpus)
    if "whisper" in args.model:
        corpus = corpus.select(corpus.durations <= 30)  # The pipeline refuses more.
    corpus = corpus.select(spread(len(corpus), args.limit))
    waveforms = [read_utterance(utterance, RATE) for utterance in corpus]
    seconds, plain = sum(map(len, waveforms)) / RATE, Normalizer()
    references = plain.many(utterance.text for utterance in corpus)
    rows = {"transformers": (pipeline,), "asrkit": (ours,)}
    if args.bfloat16:
        rows["asrkit, bfloat16"] = (ours, "bfloat16")
    if args.alone:
        rows["asrkit, batch 1"] = (ours, None, True)

    print(f"{len(corpus)} utterances, {seconds:.0f} s")
    name = args.model
    print(f"\n{name:28} {'speed':>8} {'ratio':>6} {'WER':>6} {'same text':>10}")
    peer = None
    for label, (make, *options) in rows.items():
        recognise = make(name, args.device, *options)
        recognise([waveforms[0][: 2 * RATE]])
        started = clock()
        texts = recognise(waveforms)
        speed = seconds / (clock() - started)
        peer = peer or (speed, texts)
        wer = 100 * score(references, plain.many(texts)).words.rate
        same = sum(a == b for a, b in zip(texts, peer[1], strict=True))
        print(f"{label:28} {speed:7.1f}x {speed / peer[0]:6.2f} {wer:6.2f} {same:10}", flush=True)


if __name__ == "__main__":
    main()
