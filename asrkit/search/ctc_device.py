"""The CTC prefix beam search for a batch of tensors, where they are. This has not yet run on a GPU.

It scores and prunes as ctc_beam.py does. Every shape is fixed and a step reads nothing back, so one
CUDA graph serves all frames. B is utterances, K the beam and C the tokens that a frame may offer.
"""

from collections.abc import Callable, Iterator
from math import inf, log
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from asrkit.lm.automaton import MULTIPLIER, SEED
from asrkit.lm.fusion import END, PARTS
from asrkit.lm.fusion_triton import DeviceFusion
from asrkit.search import replay
from asrkit.search.ctc_frames import CHOICE, Shortlist

# What one batch may hold of B * K * K, which bounds a step's memory, and of B * K * T, its history's.
MOST_PAIRS, MOST_HISTORY = 1 << 21, 1 << 25
_TOTAL, _CONTEXT_AND_PREFIX = 4, 6  # A fusion state's words.


def _mix(hashed: Tensor, symbol: Tensor) -> Tensor:
    return (hashed ^ (hashed >> 29) ^ symbol) * MULTIPLIER


def _total(states: Tensor) -> Tensor:
    return states.view(torch.float64)[..., _TOTAL]


def _likely(frames: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """Each frame's best log-probabilities and their tokens [T, C]. An unusable frame's are NaN."""
    frames = frames.float()
    probabilities = (frames >= 0).all() & ((frames.sum(1) - 1).abs() <= 0.01).all()
    return frames.log().where(probabilities, frames).log_softmax(1).topk(most)


class DeviceBeam:
    """One batch's search, with the settings of a SEARCH. Prefixes lie best first; unused ones score -inf."""

    def __init__(self, batch: list[Tensor], fusion: DeviceFusion, settings: Any) -> None:
        self.fusion, self.lengths, self.width = fusion, list(map(len, batch)), -log(settings["ratio"])
        self.blank, beam, self.keep, self.exact = settings[["blank", "beam", "keep", "exact"]].item()
        device, shape = batch[0].device, (len(batch), beam)
        frames, most = max(*self.lengths, 1), min(beam, batch[0].shape[1])

        # [T, B, C]. Past its end an utterance offers a certain blank, which changes no score.
        self.offers = torch.full((frames, len(batch), most), -inf, device=device)
        self.offers[..., 0] = 0
        self.choices = torch.full(self.offers.shape, self.blank, device=device)
        for i, utterance in enumerate(batch):
            self.offers[: len(utterance), i], self.choices[: len(utterance), i] = _likely(utterance, most)
        self.usable = ~self.offers.isnan().any()
        for offers, margin in (
            (self.offers[: self.exact], 200),
            (self.offers[self.exact :], settings["margin"]),
        ):
            offers.masked_fill_(offers <= offers[..., :1] - margin, -inf)

        self.t, self.ranks = (
            torch.zeros(1, dtype=torch.int64, device=device),
            torch.arange(beam, device=device),
        )
        # The acoustic log-probability of a prefix's paths that end in a blank, and in its last token.
        self.paths = torch.full((2, *shape), -inf, dtype=torch.float64, device=device)
        self.paths[0, :, 0] = 0
        # Its hash, the hash without its last token, its last three tokens, and its last token.
        self.names = torch.tensor([SEED, 0, -1, END], device=device).repeat(*shape, 1)
        self.states = fusion.start.repeat(*shape, 1)
        # The candidate that each prefix was at each frame: rank * (1 + C) + 1 + choice, or + 0 if it stayed.
        self.history = torch.zeros((frames, *shape), dtype=torch.int32, device=device)

    def step(self) -> None:
        offers, choices = (x.index_select(0, self.t)[0, :, None] for x in (self.offers, self.choices))
        hashes, parents, recent, last = self.names.unbind(2)
        pruning = self.t >= self.exact
        in_blank, in_label = self.paths.masked_fill(pruning & self._outdone(), -inf)
        both = in_blank.logaddexp(in_label)

        # [B, K, C]: each prefix with each token appended.
        is_blank, repeats = choices == self.blank, choices == last[..., None]
        longer = (in_blank[..., None].where(repeats, both[..., None]) + offers).masked_fill(is_blank, -inf)
        in_blank = both + offers.where(is_blank, -inf).amax(2)
        in_label = in_label + offers.where(repeats, -inf).amax(2)

        # [B, K, 1 + C], with the prefix itself first. An extension that is in the beam already joins it.
        labels = F.pad(longer, (1, 0), value=-inf)
        alive = both > -inf
        has_parent, parent = ((parents[..., None] == hashes[:, None]) & alive[:, None]).max(2)
        offered, choice = repeats.max(2)
        joins = alive & has_parent & offered
        twin = (parent * labels.shape[2] + 1 + choice) * joins  # Or 0, which is -inf.
        in_label = in_label.logaddexp(labels.flatten(1).gather(1, twin))
        labels.flatten(1).scatter_(1, twin, -inf)
        labels[..., 0] = in_label
        paths = torch.stack([F.pad(in_blank[..., None], (0, offers.shape[2]), value=-inf), labels])

        # The blank spells nothing, so it leaves a state as it is and costs no look-up.
        tokens = F.pad(choices, (1, 0), value=self.blank).masked_fill(labels == -inf, self.blank)
        states = self.states[:, :, None].repeat(1, 1, labels.shape[2], 1)
        self.fusion.extend_all(states, tokens)
        scores, best = (paths[0].logaddexp(labels) + _total(states)).flatten(1).topk(len(self.ranks))
        hopeless = pruning & (self.ranks >= self.keep) & (scores < scores[:, :1] - self.width)

        token = tokens.flatten(1).gather(1, best)
        names = self.names.take_along_dim((best // labels.shape[2])[..., None], 1)
        hashes, _, recent, _ = names.unbind(2)
        born = torch.stack([_mix(hashes, token), hashes, recent << 21 ^ token, token], 2)
        self.names.copy_(names.where((token == self.blank)[..., None], born))
        self.paths.copy_(paths.flatten(2).take_along_dim(best[None], 2).masked_fill(hopeless, -inf))
        self.states.copy_(states.flatten(1, 2).take_along_dim(best[..., None], 1))
        self.history.index_copy_(0, self.t, best[None].int())
        self.t += 1

    def _outdone(self) -> Tensor:
        """[B, K]: whether a prefix shares its future with a better one."""
        future = _mix(self.names[..., 2] * MULTIPLIER, self.states[..., _CONTEXT_AND_PREFIX])
        first = (future[..., None] == future[:, None]).max(2).indices
        in_blank = self.paths[0] + _total(self.states)
        return (first < self.ranks) & (self.ranks >= self.keep) & (in_blank <= in_blank.gather(1, first))

    def run(self, capture: Callable[[replay.Step], replay.Step] | None = None) -> None:
        self.step()  # The kernel is compiled outside the capture.
        with replay.lock:
            step = capture(self.step) if capture else self.step
        for _ in range(len(self.offers) - 1):
            step()

    def finished(self, most: int) -> Iterator[tuple[list[Any], np.ndarray, Shortlist]]:
        """For each utterance: up to `most` RESULT rows, the tokens that they point into, and its frames."""
        states, ctc = self.states.clone(), self.paths.logsumexp(0)
        self.fusion.extend_all(states, torch.full_like(states[..., 0], END))
        scores, best = (ctc + _total(states)).topk(most)
        parts = torch.cat([ctc[..., None], states.view(torch.float64)[..., : len(PARTS)]], 2)
        table = torch.cat([scores[..., None], parts.take_along_dim(best[..., None], 1)], 2).tolist()

        ranks, history, offers, choices = (
            x.cpu().numpy() for x in (best, self.history, self.offers, self.choices)
        )
        rows, picks = np.arange(len(ranks))[:, None], np.empty((len(history), *ranks.shape), np.int64)
        for t in reversed(range(len(history))):
            ranks, picks[t] = np.divmod(history[t, rows, ranks], 1 + choices.shape[2])
        for i, length in enumerate(self.lengths):
            own = picks[:length, i].T[:, ::-1]  # [N, T], last frame first.
            tokens = choices[np.arange(length)[::-1], i, own - 1][own > 0]
            ends = np.cumsum([0, *(own > 0).sum(1)]).tolist()
            results = [(*row, *ends[n : n + 2]) for n, row in enumerate(table[i]) if row[0] > -inf]
            listed = offers[:length, i] > -inf
            likely = np.empty(listed.sum(), CHOICE)
            likely["token"], likely["p"] = (
                choices[:length, i][listed],
                np.exp(offers[:length, i][listed], dtype=float),
            )
            yield results, tokens, Shortlist(np.r_[0, listed.sum(1).cumsum()], likely)


@torch.inference_mode()
def search_batch(batch: list[Tensor], fusion: DeviceFusion, settings: Any, most: int) -> list[Any] | None:
    """What `finished` gives for each [T, V] tensor, or None if any has an unusable frame."""
    order, beam = sorted(range(len(batch)), key=lambda i: -len(batch[i])), int(settings["beam"])
    results: dict[int, Any] = {}
    with torch.cuda.device_of(batch[0]):
        while len(results) < len(batch):
            waiting = order[len(results) :]
            size = min(MOST_PAIRS // beam, MOST_HISTORY // (len(batch[waiting[0]]) + 1)) // beam
            group = waiting[: max(size, 1)]
            search = DeviceBeam([batch[i] for i in group], fusion, settings)
            if not search.usable:
                return None
            search.run(replay.capture if batch[0].is_cuda else None)
            results.update(zip(group, search.finished(most), strict=True))
    return [results[i] for i in range(len(batch))]
