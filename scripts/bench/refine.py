"""Refinement against its own model's greedy search, and against a joint model's joint search at beam 10.

Each search's weights are tuned on the dev set first. Times are the least CPU time of several
rounds, and include word times. "Search" starts from the encoder's output, and "all" from the files.
"""

import argparse
import time

import asrkit
from asrkit.data.importers import load_corpus
from asrkit.infer.evaluation import TestSet
from asrkit.infer.tuning import tunable, tune


def tuned(recognizer, search, dev):
    options, sample = recognizer.options(search), TestSet(recognizer, dev).keep_encoded()
    return tune(lambda each: sample.evaluate(each).score, options, tunable(options)).best


def seconds(test, options):
    started = time.process_time()
    test.recognizer.decode(test.encoded(), options)
    return time.process_time() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("--refine", nargs="+", required=True, help="models with a refinement head")
    parser.add_argument("--joint", required=True, help="a model with CTC and attention heads")
    parser.add_argument("--dev", required=True, help="the corpus to tune on: RUN/manifests/dev.jsonl")
    parser.add_argument("--split", default="test")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    corpus, dev = load_corpus(args.corpus, split=args.split), load_corpus(args.dev)
    audio = sum(corpus.column("duration").to_pylist())

    rows = {}
    for model, search in [(args.joint, "joint"), *((model, "refine") for model in args.refine)]:
        recognizer = asrkit.load(model)
        tests = TestSet(recognizer, corpus).keep_encoded(), TestSet(recognizer, corpus)
        for name in ("greedy", search):
            rows[model, name] = tests, tuned(recognizer, name, dev)
    # Each round times every row, so that a busy moment favours none.
    times = {key: ([], []) for key in rows}
    for _ in range(args.rounds):
        for key, (tests, options) in rows.items():
            for test, taken in zip(tests, times[key], strict=True):
                taken.append(seconds(test, options))

    joint = [min(taken) for taken in times[args.joint, "joint"]]
    print(f"{'':8}{'errors':>7}{'WER %':>7}{'search x RT':>13}{'/ joint':>9}{'all x RT':>10}{'/ joint':>9}")
    for (model, name), (tests, options) in rows.items():
        counts = tests[0].evaluate(options).score.counts()
        search, whole = map(min, times[model, name])
        weights = "".join(f" {weight}={getattr(options, weight)}" for weight in tunable(options))
        print(
            f"{name:8}{counts.errors:7}{100 * counts.rate:7.2f}{audio / search:13.0f}{joint[0] / search:9.1f}"
            f"{audio / whole:10.0f}{joint[1] / whole:9.1f}  {model}{weights}"
        )


if __name__ == "__main__":
    main()
