"""Derives other models' output from a real character model's. Results on it are labelled as simulated."""

import io
from dataclasses import replace
from functools import cache
from itertools import islice

import numpy as np
import sentencepiece

from asrkit import CtcDecoder
from asrkit.files import read_lines


def blurred(data, noise):
    """A weak model: flatter logits with Gaussian noise, which holds for two frames at a time."""
    random = np.random.default_rng(0)
    silent = [not spelling for spelling in CtcDecoder(data.vocabulary, data.blank).vocabulary.spellings]
    silent[data.blank] = False
    logits = []
    for real in data.logits:
        added = random.standard_normal(real.shape, np.float32).repeat(2, axis=0)[: len(real)]
        logits.append(np.where(silent, real, 0.35 * real + noise * added))
    return replace(data, logits=logits)


@cache
def _pieces(size, text):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=islice(read_lines(text), 30_000),
        model_writer=model,
        model_type="bpe",
        vocab_size=size,
        character_coverage=1.0,
        bos_id=-1,
        eos_id=-1,
        num_threads=1,
        minloglevel=2,
    )
    pieces = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    return pieces, lambda word: pieces.encode(word)


def subwords(data, size, text):
    """A subword model at half the frame rate, which has the character model's doubts.

    The character model's 8 best hypotheses are cut into pieces. Each piece gets a spike with its
    hypothesis's probability, on the frames that follow its word's start. Other columns get faint noise.
    """
    pieces, spell = _pieces(size, text)
    decoder = CtcDecoder(data.vocabulary, data.blank, nbest=8, frame_seconds=0.5)
    random, logits = np.random.default_rng(0), []
    for real in data.logits:
        hypotheses = decoder.decode(real)
        shares = np.exp([h.score - hypotheses[0].score for h in hypotheses])
        p = np.exp(random.standard_normal((len(real) // 2 + 1, size), np.float32) * 2 - 16)
        for hypothesis, share in zip(hypotheses, shares / shares.sum(), strict=True):
            path, t = np.zeros(2 * len(real) + 2, int), 0  # Column 0, <unk> to SentencePiece, is the blank.
            for word in hypothesis.words:
                t = max(t, int(word.start))
                for token in spell(word.word):
                    t += path[t - 1] == token
                    path[t], t = token, t + 1
            p[np.arange(len(p)), path[: len(p)]] += share
        logits.append(np.log(p))
    vocabulary = ["", *map(pieces.id_to_piece, range(1, size))]
    result = replace(
        data, logits=logits, vocabulary=vocabulary, blank=0, frame_seconds=2 * data.frame_seconds
    )
    result.spell = spell
    return result
