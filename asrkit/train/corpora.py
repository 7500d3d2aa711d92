"""A run's training, dev and test sets."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from asrkit.data.corpus import Corpus
from asrkit.data.importers import load_corpus, split_role, splits
from asrkit.errors import UserError
from asrkit.train.settings import as_list

log = logging.getLogger(__name__)

_MOST_HELD_OUT = 3000  # Utterances: more would slow validation and tell little more.


@dataclass
class Corpora:
    train: dict[str, Corpus] = field(default_factory=dict)
    dev: dict[str, Corpus] = field(default_factory=dict)
    test: dict[str, Corpus] = field(default_factory=dict)
    fingerprint: str = ""  # Of the sets that are read from their source at every launch.
    to_keep: dict[Path, Corpus] = field(default_factory=dict)  # Manifests for the run folder.


def describe(corpus: Corpus) -> str:
    return f"{len(corpus)} utterances, {corpus.durations.sum() / 3600:.2f} h"


def _parse(source: str) -> tuple[str, str | None]:
    path, mark, split = source.rpartition("::")
    return (path, split) if mark and not Path(source).exists() else (source, None)


def _name(role: str, sources: list[str], index: int, taken: Mapping[str, Corpus]) -> str:
    if len(sources) == 1:
        return role
    path, split = _parse(sources[index])
    name = re.sub(r"[^\w-]+", "_", split or Path(path).name.split(".")[0])
    name = name if name.startswith(role) else f"{role}-{name}"
    return f"{name}-{index + 1}" if name in taken else name


def read_corpora(data: Mapping[str, Any], manifests: Path, resuming: bool) -> Corpora:
    """A PATH::SPLIT is prepared once, and read from `manifests` on later launches."""
    sources = {role: as_list(data[role]) for role in ("train", "dev", "test")}
    if data["weights"] and len(data["weights"]) != len(sources["train"]):
        raise UserError(
            f"data.weights has {len(data['weights'])} values for {len(sources['train'])} training sets"
        )
    if not sources["dev"]:
        whole = [path for path, split in map(_parse, sources["train"]) if split is None]
        own = [path for path in whole if "dev" in map(split_role, splits(path))]
        sources["dev"] = own if len(own) == len(sources["train"]) else []
    found = Corpora()
    for role, listed in sources.items():
        sets: dict[str, Corpus] = getattr(found, role)
        for index, (path, split) in enumerate(map(_parse, listed)):
            name = _name(role, listed, index, sets)
            prepared = manifests / f"{name}.jsonl"
            if split and resuming and prepared.exists():
                sets[name] = load_corpus(prepared)
                continue
            sets[name] = load_corpus(path, data["encoding"], split or role, data["phones"])
            if split:
                found.to_keep[prepared] = sets[name]
            elif role != "test":
                found.fingerprint += sets[name].fingerprint()
    if not found.dev:
        held = []
        for name, corpus in found.train.items():
            mask = hold_out(corpus, data["dev_share"])
            found.train[name] = corpus.select(~mask)
            held.append(corpus.select(mask))
        found.dev["dev"] = found.to_keep[manifests / "dev.jsonl"] = Corpus.concat(held)
    return found


def _codes(corpus: Corpus, name: str) -> np.ndarray:
    """A number for each distinct value of a field, and -1 where it is unknown."""
    encoded = pc.dictionary_encode(corpus.column(name))
    return pa.chunked_array([chunk.indices for chunk in encoded.chunks]).fill_null(-1).to_numpy()


def hold_out(corpus: Corpus, share: float) -> np.ndarray:
    """A mask of the dev set: whole speakers of each language if they are small enough, else utterances.

    It does not depend on the run's seed, so that runs which differ in the seed can be compared.
    """
    if len(corpus) < 2:
        raise UserError(f"{corpus[0].origin}: one utterance cannot be both training and dev set")
    rng = np.random.default_rng(0)
    speakers, languages = _codes(corpus, "speaker"), _codes(corpus, "language")
    mask, by_speaker = np.zeros(len(corpus), bool), True
    share = min(share, _MOST_HELD_OUT / len(corpus))
    for language in np.unique(languages):
        rows = np.flatnonzero(languages == language)
        wanted = min(max(1, round(share * len(rows))), len(rows) - 1)
        counts = np.bincount(speakers[rows] + 1)[1:]
        small = rng.permutation(np.flatnonzero((counts > 0) & (counts <= max(wanted, len(rows) // 5))))
        chosen = small[: np.searchsorted(np.cumsum(counts[small]), wanted) + 1]
        if wanted <= counts[chosen].sum() <= len(rows) // 2 and wanted:
            mask[rows[np.isin(speakers[rows], chosen)]] = True
        else:
            mask[rng.choice(rows, wanted, replace=False)], by_speaker = True, False
    if not mask.any():
        mask[-1] = True
    how = "whole speakers" if by_speaker else "at random, for want of enough known speakers"
    log.info(f"held out {mask.sum()} of {len(corpus)} utterances as the dev set ({how})")
    return mask
