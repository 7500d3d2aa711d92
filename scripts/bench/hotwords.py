"""Measure what hotwords do to rare words, to other words and to the time, and how good confidences are.

    python scripts/bench/hotwords.py test.npz test-clean.biasing_100.tsv --lm lm.arpa

The lists are those of Meta's fbai-speech: a line has an id, the text, its rare words, and a biasing
list of those words with distractors. emissions.py describes the other file.
"""

import argparse
import json
import logging
from collections import Counter
from pathlib import Path

import jiwer
import numpy as np
from ctc_beam import pyctcdecode_for, timed
from emissions import Emissions

from asrkit import CtcDecoder
from asrkit.lm.hotwords import compile_hotwords


def read_lists(path, ids):
    """Each utterance's rare words, and its biasing list."""
    rows = {row[0]: row for row in (line.upper().split("\t") for line in path.read_text().splitlines())}
    return ([json.loads(rows[name][column]) for name in ids] for column in (2, 3))


def error_rates(references, texts, rare, lists):
    """WER in percent on rare words and on the others. An inserted word is rare if it was listed."""
    errors, words = Counter(), Counter()
    result = jiwer.process_words(references, texts)
    for said, heard, chunks, own, listed in zip(
        result.references, result.hypotheses, result.alignments, rare, lists, strict=True
    ):
        words.update(word in own for word in said)
        for chunk in chunks:
            if chunk.type == "insert":
                errors.update(word in listed for word in heard[chunk.hyp_start_idx : chunk.hyp_end_idx])
            elif chunk.type != "equal":
                errors.update(word in own for word in said[chunk.ref_start_idx : chunk.ref_end_idx])
    return 100 * errors[True] / words[True], 100 * errors[False] / words[False]


def confidence_auc(references, hypotheses):
    """How often a right word is more confident than a wrong one."""
    alignments = jiwer.process_words(references, [hypothesis.text for hypothesis in hypotheses]).alignments
    right, wrong = [], []
    for hypothesis, chunks in zip(hypotheses, alignments, strict=True):
        for chunk in chunks:
            words = hypothesis.words[chunk.hyp_start_idx : chunk.hyp_end_idx]
            (right if chunk.type == "equal" else wrong).extend(word.confidence for word in words)
    return (1 + np.sign(np.subtract.outer(right, wrong)).mean()) / 2


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("emissions", type=Path)
    parser.add_argument("lists", type=Path)
    parser.add_argument("--lm", type=Path, required=True)
    parser.add_argument("--alpha", type=float, default=0.5)
    parser.add_argument("--beta", type=float, default=1.0)
    args = parser.parse_args()
    logging.getLogger("pyctcdecode").setLevel(logging.ERROR)
    data = Emissions.load(args.emissions)
    rare, lists = read_lists(args.lists, data.ids)
    # The words that are said, filled up with distractors.
    many = list(dict.fromkeys(word for words in (*rare, *lists) for word in words))[:10_000]

    def ours(lm, shared=(), own=None):
        compile_hotwords.cache_clear()  # Building the list is part of the time.
        decoder = CtcDecoder(data.vocabulary, data.blank, 32, lm, args.alpha, args.beta, hotwords=shared)
        return [hypotheses[0].text for hypotheses in decoder.decode_batch(data.logits, hotwords=own)]

    def peer(own):
        decoder = pyctcdecode_for(data, args.lm, args.alpha, args.beta)
        return [decoder.decode(x, 10, hotwords=words) for x, words in zip(data.logits, own, strict=True)]

    print(f"{'':<40}{'rare WER':>9}{'other WER':>11}{'seconds':>9}")
    for name, work in {
        "no LM": lambda: ours(None),
        "no LM, a list an utterance": lambda: ours(None, own=lists),
        "LM": lambda: ours(args.lm),
        "LM, a list an utterance": lambda: ours(args.lm, own=lists),
        f"LM, one list of {len(many):,}": lambda: ours(args.lm, many),
        "pyctcdecode, LM": lambda: peer([None] * len(lists)),
        "pyctcdecode, LM, a list an utterance": lambda: peer(lists),
    }.items():
        texts, seconds = timed(work)
        on_rare, on_others = error_rates(data.references, texts, rare, lists)
        print(f"{name:<40}{on_rare:>9.2f}{on_others:>11.2f}{seconds:>9.3f}", flush=True)

    decoder = CtcDecoder(data.vocabulary, data.blank, lm=args.lm, alpha=args.alpha, beta=args.beta)
    for name, decode in ("greedy", decoder.greedy), ("LM beam", lambda x: decoder.decode(x)[0]):
        print(
            f"confidence AUC, {name}: {confidence_auc(data.references, list(map(decode, data.logits))):.3f}"
        )


if __name__ == "__main__":
    main()
