"""The compiled CTC prefix beam search.

Probabilities are plain numbers, rescaled every frame, with the fusion score multiplied in: merging two
paths is then one addition. The beam has two halves, this frame's and the next one's. Each half's
`ranks` is a permutation of its slots, best first, so the slot after the last prefix is always spare.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import carray, types
from numba.extending import intrinsic

from asrkit.errors import UserError
from asrkit.lm.automaton import SEED, helper, jit, kernel, mix
from asrkit.lm.fusion import END, PARTS, STATE, Tables, extend, inside_word
from asrkit.search.ctc_frames import select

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
        *[(name, "f8") for name in ("margin", "ratio", "inside", "reach")],
        *[(name, "i8") for name in ("frames", "half", "count", "links")],
        *[(name, "f8") for name in ("scale", "log_scale")],
    ]
)
# The tokens are tokens[start:end], last first. An unused result starts at -1.
RESULT = np.dtype([*[(name, "f8") for name in ("score", "ctc", *PARTS)], ("start", "i8"), ("end", "i8")])
_MAX_PREFIXES, _MAX_LINKS = 1 << 21, 1 << 29
_MAX_STEP = 150.0  # In natural logs. It keeps products inside float64; final scores are not clipped.


class Beam(NamedTuple):
    """A search's memory. The kernels allocate nothing."""

    search: np.ndarray  # One SEARCH: the settings, and how far it has come.
    prefixes: np.ndarray
    states: np.ndarray  # Each prefix's fusion state.
    ranks: np.ndarray
    links: np.ndarray  # The tree of tokens so far.
    scratch: np.ndarray  # For a hash table.
    offered: np.ndarray  # Each token's probability during a frame, and otherwise zero.

    @staticmethod
    def allocate(search: np.ndarray, columns: int, prefixes: int, links: int) -> "Beam":
        slots = 2 * (prefixes + 1)
        halves = np.empty(slots, PREFIX), np.empty(slots, STATE), np.empty(slots, RANK)
        scratch = np.empty((16 * slots, 2), np.int64), np.zeros(columns)
        return Beam(search.copy(), *halves, np.empty(links, LINK), *scratch)

    def grown(self) -> "Beam":
        """The same search with more of whatever ran out."""
        half, count, links, width = self.search[["half", "count", "links", "beam"]].item()
        if links > _MAX_LINKS or len(self.ranks) > 2 * _MAX_PREFIXES:
            raise UserError(f"beam={width} needs more memory than a search may take. Use a smaller beam.")
        if links + count > len(self.links):
            return self._replace(links=np.concatenate([self.links, self.links]))
        ranks = self.ranks[half * len(self.ranks) // 2 :][:count]
        new = Beam.allocate(self.search, len(self.offered), min(2 * len(self.ranks), width), 0)
        new.prefixes[:count], new.states[:count] = self.prefixes[ranks["slot"]], self.states[ranks["slot"]]
        new.ranks["slot"], new.ranks["p"][:count], new.search["half"] = range(len(new.ranks)), ranks["p"], 0
        return new._replace(links=self.links)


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
def reset(beam: Beam, start: np.ndarray) -> None:
    """Leave only the empty prefix, with the fusion state start[0]."""
    search, empty = beam.search[0], beam.prefixes[0]
    search.frames, search.half, search.count, search.links, search.scale, search.log_scale = 0, 0, 1, 0, 1, 0
    for slot in range(len(beam.ranks)):
        beam.ranks[slot].slot = slot
    beam.ranks[0].p, beam.states[0] = 1.0, start[0]
    empty.blank, empty.label, empty.fused = 1.0, 0.0, 0.0
    empty.hash, empty.recent, empty.token = SEED, -1, END


@kernel
def advance(beam: Beam, tables: Tables, starts: np.ndarray, choices: np.ndarray, t: int) -> int:
    """Consume a Shortlist from frame t. Gives the frame it stopped at: before the end if out of room."""
    searches, prefixes, states, ranks, links, index, offered = beam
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
        while mask < 16 * count - 1:  # Sparse, since a second probe costs more than the clearing.
            mask += mask + 1
        for row in range(mask + 1):
            index[row, 1] = -1
        best, recombining = 0.0, pruning and count > search.keep
        for k in range(old, old + count):
            slot = ranks[k].slot
            prefix, state = prefixes[slot], states[slot]
            best = max(best, ranks[k].p)
            if recombining:
                future = mix(mix(prefix.recent, np.int64(state.context) << 32), np.int64(state.prefix))
                future = mix(future, np.int64(state.phrase))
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
                prefix.blank, prefix.label = prefix.blank / best, prefix.label / best
                ranks[k].p /= best
        for at in range(first, last):
            offered[choices[at].token] = choices[at].p

        kept, floor = 0, 0.0
        for k in range(old, old + count):
            if ranks[k].p == 0:
                continue
            # The prefix as it is, with the paths that reach it from a parent in the beam.
            prefix = prefixes[ranks[k].slot]
            blank, label = ranks[k].p * offered[search.blank], 0.0
            if prefix.token != END and offered[prefix.token] > 0:
                label, slot = prefix.label, index[_seek(index, mask, prefix.parent), 1]
                if slot >= 0:
                    parent = prefixes[slot]
                    unrepeated = parent.label if parent.token != prefix.token else 0.0
                    label += (parent.blank + unrepeated) * prefix.step
                label *= offered[prefix.token]
            if blank + label > floor:
                slot = ranks[new + kept].slot
                prefixes[slot], states[slot] = prefix, states[ranks[k].slot]
                prefixes[slot].blank, prefixes[slot].label = blank, label
                kept, floor = _admit(search, ranks, new, kept, blank + label, pruning)

            # Its extensions. Fusion is consulted only for those that it could still lift into the beam.
            history = -1
            for at in range(first, last):
                token, p = choices[at].token, ranks[k].p * choices[at].p
                if p * search.reach <= floor:
                    break
                if token == prefix.token:
                    p = prefix.blank * choices[at].p
                reach = search.inside if inside_word(tables, states[ranks[k].slot], token) else search.reach
                if token == search.blank or p * reach <= floor:
                    continue
                key = mix(prefix.hash, token)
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
def conclude(beam: Beam, tables: Tables, results: np.ndarray, tokens: np.ndarray, used: int) -> int:
    """Write the best whole sentences to `results` [N] and their tokens from tokens[used], which needs a
    place for each frame and result. Gives the places then used. The search itself can go on.
    """
    search, room = beam.search[0], len(beam.ranks) // 2
    old, new = search.half * room, (1 - search.half) * room
    kept = 0
    for k in range(search.count):
        rank, state = beam.ranks[old + k], beam.states[new]  # The idle half serves as scratch.
        beam.states[new] = beam.states[rank.slot]
        if search.fusing:
            extend(tables, state, END)
        ctc = math.log(rank.p) + math.log(search.scale) + search.log_scale - beam.prefixes[rank.slot].fused
        at = kept
        while len(results) < search.count and at > 0 and results[at - 1].score < ctc + state.total:
            if at < len(results):
                results[at] = results[at - 1]
            at -= 1
        if at < len(results):
            result, kept = results[at], kept + (kept < len(results))
            result.score, result.ctc, result.end = ctc + state.total, ctc, rank.slot
            result.lm, result.length, result.unknown = state.lm, state.length, state.unknown
            result.hotwords = state.hotwords
    for k in range(len(results)):
        result = results[k]
        result.start = -1
        if k < kept:
            token, history = beam.prefixes[result.end].token, beam.prefixes[result.end].history
            result.start = used
            while token != END:
                tokens[used], token, history = token, beam.links[history].token, beam.links[history].before
                used += 1
            result.end = used
    return used


@intrinsic
def _floats_at(typing: Any, address: Any) -> Any:
    pointer = types.CPointer(types.float32)
    return pointer(types.int64), lambda target, builder, _, args: builder.inttoptr(
        args[0], target.get_value_type(pointer)
    )


@jit(cache=True, nogil=True, no_cfunc_wrapper=True)
def search_all(
    beam: Beam,
    tables: Tables,
    start: np.ndarray,
    inputs: np.ndarray,
    starts: np.ndarray,
    choices: np.ndarray,
    results: np.ndarray,
    tokens: np.ndarray,
) -> tuple[int, int]:
    """Decode the float32 arrays whose address and length are in `inputs` [B, 2] into `results` [B, N].

    One call does many, since threads that take Python's lock for each utterance mostly wait for it.
    The beam must have room for its full width. Gives the first utterance and frame that are unusable.
    """
    search, first, used = beam.search[0], 0, np.int64(0)
    for i in range(len(inputs)):
        frames = carray(_floats_at(inputs[i, 0]), (inputs[i, 1], len(beam.offered)))  # type: ignore[call-arg]
        own = starts[first : first + len(frames) + 1]
        bad = select(frames, search.beam, search.margin, search.exact, own, choices)
        if bad >= 0:
            return i, bad
        reset(beam, start)
        advance(beam, tables, own, choices, np.int64(0))
        used = conclude(beam, tables, results[i], tokens, used)
        first += len(frames)
    return 0, -1
