"""`fusion.extend_all` in Triton, on the same flat arrays, without hotwords. It has not yet run on a GPU.

A lane follows one state. Loops go on until the block's last lane is through.
"""

# mypy: allow-untyped-defs

from functools import lru_cache

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from asrkit.lm import automaton, fusion
from asrkit.lm.arpa import MAX_ORDER
from asrkit.lm.ngram import NgramLM

BLOCK = 128
# A kernel sees only constants of this type. The first five are the words of a NODE.
PARENT, SYMBOL, LINK, SCORE, REST = map(tl.constexpr, range(5))
ROOT, ABSENT, MULTIPLIER = map(tl.constexpr, (automaton.ROOT, automaton.ABSENT, automaton.MULTIPLIER))
END, SPACE, WORD, CHAR = map(tl.constexpr, (fusion.END, fusion.SPACE, fusion.WORD, fusion.CHAR))
LONGEST = tl.constexpr(MAX_ORDER)


@triton.jit
def _number(address, mask):
    return tl.load(address, mask, other=0).to(tl.float32, bitcast=True).to(tl.float64)


@triton.jit
def _child(table, rows, parent, symbol, wanted):
    direct = tl.load(table + SYMBOL).to(tl.int64)
    key = parent << 32
    mixed = ((key ^ (key >> 29) ^ symbol).to(tl.uint64) * MULTIPLIER >> 32).to(tl.int64)
    row = tl.where((parent == ROOT) & (symbol < direct), symbol, direct + (mixed * (rows - direct) >> 32))
    found, wanted, probes = tl.full(row.shape, ABSENT, tl.int64), wanted & (direct > 0), 0
    while (tl.max(wanted.to(tl.int32), 0) > 0) & (probes < rows):
        wanted &= (row > 0) & (row < rows)
        held = tl.load(table + 5 * row + SYMBOL, wanted, other=0)
        hit = wanted & (held == symbol) & (tl.load(table + 5 * row + PARENT, wanted, other=0) == parent)
        found, wanted = tl.where(hit, row, found), wanted & ~hit & (held != 0)
        row, probes = tl.where(row + 1 < rows, row + 1, direct), probes + 1
    return found


@triton.jit
def _query(table, rows, context, unit):
    """As `ngram.query`. A lane whose unit is 0 scores nothing and keeps its context."""
    score, row = tl.full(unit.shape, 0, tl.float64), tl.full(unit.shape, ABSENT, tl.int64)
    wanted, node, turns = unit != 0, context, 0
    while (tl.max(wanted.to(tl.int32), 0) > 0) & (turns <= LONGEST):
        wanted &= (node >= 0) & (node < rows)
        row = tl.where(wanted, _child(table, rows, node, unit, wanted), row)
        score += _number(table + tl.where(row == ABSENT, 5 * node + REST, 5 * row + SCORE), wanted)
        wanted &= row == ABSENT
        node, turns = tl.load(table + 5 * node + LINK, wanted, other=0).to(tl.int64), turns + 1
    context, wanted, turns = tl.where(unit != 0, ROOT, context), row > 0, 0
    while (tl.max(wanted.to(tl.int32), 0) > 0) & (turns < LONGEST):
        predicts = _number(table + 5 * row + REST, wanted) != 0
        context = tl.where(predicts, row, context)
        row = tl.load(table + 5 * row + LINK, wanted & ~predicts, other=0).to(tl.int64)
        wanted, turns = (row > 0) & (row < rows), turns + 1
    return score, context


@triton.jit
def _extend(
    floats, ints, tokens, count, weights, starts, spelling, ngrams, ngram_rows, lexicon, lexicon_rows,
    KIND: tl.constexpr, LAST: tl.constexpr, UNKNOWN: tl.constexpr, GAP: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    lane = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    real = lane < count
    alpha, beta, rarest = tl.load(weights), tl.load(weights + 1), tl.load(weights + 2)
    to_rarest, unknown_cost, letter_cost = tl.load(weights + 3), tl.load(weights + 4), tl.load(weights + 5)
    floats, ints = floats + 8 * lane, ints + 16 * lane + 12  # Two views of a STATE.
    lm, length, unknown = tl.load(floats, real), tl.load(floats + 1, real), tl.load(floats + 2, real)
    context, prefix = tl.load(ints, real, other=0).to(tl.int64), tl.load(ints + 1, real, other=0).to(tl.int64)
    letters, token = tl.load(ints + 2, real, other=0), tl.load(tokens + lane, real, other=0)
    at, stop = tl.load(starts + token + 1, real, other=0), tl.load(starts + token + 2, real, other=0)

    while tl.max(stop - at, 0) > 0:
        going = at < stop
        space = going & (tl.load(spelling + 3 * at + 1, going, other=0) == SPACE)
        letter, ends_word = going & ~space, space & (letters > 0)
        unit = tl.load(spelling + 3 * at + 2, going, other=0)
        held, cost = tl.full([BLOCK], 0, tl.int32), unknown_cost
        if KIND == WORD:
            word = tl.load(lexicon + 5 * prefix + LINK, ends_word & (prefix != ABSENT), other=0)
            unit = tl.where(ends_word, tl.where(word != 0, word, UNKNOWN), 0)
            cost = unknown_cost + letter_cost * letters
            symbol = tl.load(spelling + 3 * at, going, other=0).to(tl.int64)
            longer = _child(lexicon, lexicon_rows, prefix, symbol, letter & (prefix != ABSENT))
            prefix = tl.where(letter, longer, prefix)
        elif KIND == CHAR:
            held, unit = tl.where(letter & (letters == 0), GAP, 0), tl.where(space, 0, unit)
        for turn in range(3):
            due = tl.where(turn == 0, held, tl.where(turn == 1, unit, (going & (token == END)) * LAST))
            if tl.max(due, 0) > 0:
                score, context = _query(ngrams, ngram_rows, context, due.to(tl.int64))
                lm += alpha * score
                length += tl.where((due != 0) & (turn < 2), beta, 0.0)
                unknown += tl.where(due == UNKNOWN, alpha * (to_rarest - cost), 0.0)
        letters = tl.where(letter, tl.maximum(letters, 0) + 1, tl.where(ends_word, 0, letters))
        prefix, at = tl.where(ends_word, ROOT, prefix), at + 1

    total = lm + length + unknown
    if KIND == WORD:
        likeliest = _number(lexicon + 5 * prefix + REST, (letters > 0) & (prefix != ABSENT))
        estimate = tl.where(prefix != ABSENT, likeliest, rarest - (unknown_cost + letter_cost * letters))
        total += tl.where(letters > 0, alpha * estimate + beta, 0.0)
    tl.store(floats, lm, real)
    tl.store(floats + 1, length, real)
    tl.store(floats + 2, unknown, real)
    tl.store(floats + 4, total, real)
    tl.store(ints, context.to(tl.int32), real)
    tl.store(ints + 1, prefix.to(tl.int32), real)
    tl.store(ints + 2, letters, real)


def _words(records: np.ndarray, device: torch.device) -> Tensor:
    """[N] records as [N, their 32-bit words]."""
    return torch.from_numpy(records.view(np.int32).reshape(len(records), -1)).to(device)


@lru_cache(maxsize=2)
def _ngrams(lm: NgramLM, device: torch.device) -> Tensor:
    """Decoders with other weights share a model's copy."""
    return _words(lm.table, device)


class DeviceFusion:
    """A Fusion's tables on a device. A state is a STATE's bytes as 8 int64."""

    def __init__(self, source: fusion.Fusion, device: torch.device) -> None:
        tables, settings = source.tables, source.tables.settings[0]
        self.start = torch.from_numpy(source.start.view(np.int64)).to(device)
        self.arguments: tuple[object, ...] = ()
        if source.lm is not None and source.active:
            names = ["alpha", "beta", "rarest", "to_rarest", "unknown_cost", "letter_cost"]
            weights = torch.tensor(settings[names].item(), dtype=torch.float64, device=device)
            spelling = torch.from_numpy(tables.starts).to(device), _words(tables.letters, device)
            ngrams, lexicon = _ngrams(source.lm, device), _words(tables.lexicon, device)
            marks = settings[["kind", "end", "unknown", "space"]].item()
            self.arguments = weights, *spelling, ngrams, len(ngrams), lexicon, len(lexicon), *marks

    def extend_all(self, states: Tensor, tokens: Tensor) -> None:
        """Append `tokens` [...], which are columns or END, to contiguous `states` [..., 8] in place."""
        if self.arguments:
            count = tokens.numel()
            # The interpreter's time goes by the block, whatever its size.
            block = BLOCK if states.is_cuda else triton.next_power_of_2(count)
            views = states.view(torch.float64), states.view(torch.int32)
            _extend[(triton.cdiv(count, block),)](*views, tokens.contiguous(), count, *self.arguments, block)
