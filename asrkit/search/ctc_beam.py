"""The compiled CTC prefix beam search.

Probabilities are plain numbers, rescaled every frame, with the fusion score multiplied in: merging two
paths is then one addition. The beam has two halves, this frame's and the next one's. Each half's
`ranks` is a permutation of its slots, best first, so the slot after the last prefix is always spare.
"""

import math
from typing import Any

import numpy as np

from asrkit.lm.automaton import MIX, helper, kernel
from asrkit.lm.fusion import END, Tables, extend

PREFIX = np.dtype(
    [
        ("blank", "f8"),  # The probability of its paths that end in a blank,
        ("label", "f8"),  # and of those that end in its last token.
        ("step", "f8"),  # What fusion multiplied by for that token.
        ("fused", "f8"),  # The log of all its steps.
        ("hash", "i8"),
        ("parent", "i8"),  # The hash without the last token.
        ("recent", "i8"),  # The last three tokens.
        ("token", "i4"),
        ("history", "i4"),  # Where the tokens before the last one end.
    ]
)
RANK = np.dtype([("p", "f8"), ("slot", "i8")])
LINK = np.dtype([("before", "i4"), ("token", "i4")])
SEARCH = np.dtype(
    [
        *[(name, "i8") for name in ("blank", "beam", "keep", "exact", "fusing")],
        *[(name, "f8") for name in ("ratio", "reach")],
        *[(name, "i8") for name in ("frames", "half", "count", "links")],
        *[(name, "f8") for name in ("scale", "log_scale")],
    ]
)
_MAX_STEP = 150.0  # In natural logs. It keeps products inside float64; final scores are not clipped.


@helper
def _seek(index: np.ndarray, mask: int, key: int) -> int:
    """The row of `index` [N, 2] (key, slot or -1) that has this key, or the free one for it."""
    row = (key >> 36) & mask
    while index[row, 1] >= 0 and index[row, 0] != key:
        row = (row + 1) & mask
    return row


@helper
def _admit(
    search: Any, ranks: np.ndarray, base: int, count: int, p: float, pruning: bool
) -> tuple[int, float]:
    """Rank the prefix in the spare slot. Gives the new count and the probability to beat from now on."""
    at, slot = base + count, ranks[base + count].slot
    while pruning and at > base and ranks[at - 1].p < p:
        ranks[at] = ranks[at - 1]
        at -= 1
    ranks[at].p, ranks[at].slot = p, slot
    count += count < search.beam
    if not pruning or count < search.keep:
        return count, 0.0
    floor = min(ranks[base].p * search.ratio, ranks[base + search.keep - 1].p)
    return count, max(floor, ranks[base + count - 1].p) if count == search.beam else floor


@kernel
def advance(
    searches: np.ndarray,
    tables: Tables,
    starts: np.ndarray,
    choices: np.ndarray,
    t: int,
    prefixes: np.ndarray,
    states: np.ndarray,
    ranks: np.ndarray,
    links: np.ndarray,
    index: np.ndarray,
    offered: np.ndarray,
) -> int:
    """Consume a Shortlist from frame t. Gives the frame it stopped at: earlier than the end if out of room.

    `index` is scratch with at least 8 rows for each slot of a half, and `offered` [V] is all zeros.
    """
    search, room = searches[0], len(prefixes) // 2
    while t < len(starts) - 1:
        first, last = starts[t], starts[t + 1]
        old, new, count = search.half * room, (1 - search.half) * room, search.count
        if min(count * (last - first + 1), search.beam) >= room or search.links + count > len(links):
            break
        t += 1
        search.frames += 1
        pruning = search.frames > search.exact
        if search.scale < 1e-30:
            search.log_scale, search.scale = search.log_scale + math.log(search.scale), 1.0
        if last == first + 1 and choices[first].token == search.blank:  # Most frames: no rank changes.
            search.scale *= choices[first].p
            for k in range(old, old + count):
                prefix = prefixes[ranks[k].slot]
                prefix.blank, prefix.label = prefix.blank + prefix.label, 0.0
            continue

        # Index the prefixes by hash. Drop those that share their future with a better one.
        mask = 3
        while mask < 4 * count - 1:
            mask += mask + 1
        for row in range(mask + 1):
            index[row, 1] = -1
        best, recombining = 0.0, pruning and count > search.keep
        for k in range(old, old + count):
            slot = ranks[k].slot
            prefix, state = prefixes[slot], states[slot]
            best = max(best, ranks[k].p)
            if recombining:
                future = (
                    ((prefix.recent * MIX + state.context) * MIX + state.prefix) * MIX + state.phrase
                ) * MIX
                row = _seek(index, mask, future)
                if index[row, 1] < 0:
                    index[row, 0], index[row, 1] = future, slot
                elif k - old >= search.keep and prefix.blank <= prefixes[index[row, 1]].blank:
                    ranks[k].p = 0.0
                    continue
            row = _seek(index, mask, prefix.hash)
            index[row, 0], index[row, 1] = prefix.hash, slot
        if not 1e-30 < best < 1e30:
            search.log_scale += math.log(best)
            for k in range(old, old + count):
                prefix = prefixes[ranks[k].slot]
                prefix.blank, prefix.label, ranks[k].p = (
                    prefix.blank / best,
                    prefix.label / best,
                    ranks[k].p / best,
                )
        for at in range(first, last):
            offered[choices[at].token] = choices[at].p

        # Prefixes that stay as they are, with the paths that reach them from a parent in the beam.
        kept, floor = 0, 0.0
        for k in range(old, old + count):
            if ranks[k].p == 0:
                continue
            prefix = prefixes[ranks[k].slot]
            blank, label = ranks[k].p * offered[search.blank], 0.0
            if prefix.token != END and offered[prefix.token] > 0:
                label, slot = prefix.label, index[_seek(index, mask, prefix.parent), 1]
                if slot >= 0:
                    parent = prefixes[slot]
                    label += (
                        parent.blank + (parent.label if parent.token != prefix.token else 0.0)
                    ) * prefix.step
                label *= offered[prefix.token]
            if blank + label > floor:
                slot = ranks[new + kept].slot
                prefixes[slot], states[slot] = prefix, states[ranks[k].slot]
                prefixes[slot].blank, prefixes[slot].label = blank, label
                kept, floor = _admit(search, ranks, new, kept, blank + label, pruning)

        # New prefixes. Fusion is consulted only for those that it could still lift into the beam.
        for k in range(old, old + count):
            prefix, history = prefixes[ranks[k].slot], -1
            for at in range(first, last):
                token, p = choices[at].token, ranks[k].p * choices[at].p
                if p * search.reach <= floor:
                    break
                if token == prefix.token:
                    p = prefix.blank * choices[at].p
                if token == search.blank or p * search.reach <= floor:
                    continue
                key = (prefix.hash ^ (prefix.hash >> 29) ^ (token + 1)) * MIX
                if index[_seek(index, mask, key), 1] >= 0:
                    continue
                slot, gain, step = ranks[new + kept].slot, 0.0, 1.0
                states[slot] = states[ranks[k].slot]
                if search.fusing:
                    extend(tables, states[slot], token)
                    gain = states[slot].total - states[ranks[k].slot].total
                    if gain != 0:
                        gain = _MAX_STEP if gain > _MAX_STEP else gain if gain > -_MAX_STEP else -_MAX_STEP
                        step = math.exp(gain)
                if p * step > floor:
                    if history < 0:
                        history, search.links = search.links, search.links + 1
                        links[history].before, links[history].token = prefix.history, prefix.token
                    born = prefixes[slot]
                    born.blank, born.label, born.step, born.fused = 0.0, p * step, step, prefix.fused + gain
                    born.hash, born.parent, born.recent = key, prefix.hash, prefix.recent << 21 ^ token
                    born.token, born.history = token, history
                    kept, floor = _admit(search, ranks, new, kept, p * step, pruning)

        for at in range(first, last):
            offered[choices[at].token] = 0.0
        while kept > 1 and ranks[new + kept - 1].p < floor:
            kept -= 1
        if kept:
            search.half, search.count = 1 - search.half, kept
    return t


@kernel
def trace(prefixes: np.ndarray, slot: int, links: np.ndarray, tokens: np.ndarray) -> int:
    """Write a prefix's tokens at the end of `tokens`, which has a place a frame. Gives where they start."""
    at, token, history = len(tokens), prefixes[slot].token, prefixes[slot].history
    while token != END:
        at -= 1
        tokens[at], token, history = token, links[history].token, links[history].before
    return at
