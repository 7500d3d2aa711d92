"""The settings of a search, as `search.NAME=...` gives them."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from asrkit.errors import UserError, unknown

# The heads that each search needs. A model starts out with the first that fits it.
SEARCHES = {
    "transducer": ("transducer",),
    "greedy": ("ctc",),
    "beam": ("ctc",),
    "refine": ("ctc", "refine"),
    "attention": ("attention",),
    "rescore": ("ctc", "attention"),
    "joint": ("ctc", "attention"),
}
# These follow one hypothesis, so they have no use for a beam, an LM or hotwords.
BEAMLESS = ("greedy", "refine")


@dataclass(frozen=True)
class SearchOptions:
    name: str = "greedy"
    beam: int = 10
    nbest: int = 1
    ctc_weight: float = 0.5
    lm: str | None = None
    lm_unit: str = "auto"
    alpha: float = 0.5
    beta: float = 1.0
    neural_lm: str | None = None
    neural_weight: float = 0.3
    hotwords: Sequence[str] = ()
    hotword_weight: float | None = None
    language: str | None = None
    task: str | None = None
    end_margin: float = 1.0
    min_labels: int = 0
    max_labels: int = 100_000
    passes: int = 4
    threshold: float = 0.95

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or self.name not in SEARCHES:
            raise unknown("search", self.name, SEARCHES)
        for name, low, high in [
            # A decoder's work grows with the square of its beam.
            ("beam", 1, 100_000 if SEARCHES[self.name] == ("ctc",) else 1000),
            ("nbest", 1, 1000),
            ("min_labels", 0, 100_000),
            ("max_labels", 1, 100_000),
            ("passes", 1, 100),
        ]:
            self._check_number(name, (int,), "a whole number", low, high)
        for name, low, high in [
            ("ctc_weight", 0, 1),
            ("threshold", 0, 1),
            ("alpha", 0, 100),
            ("beta", -100, 100),
            ("neural_weight", 0, 100),
            ("end_margin", 0, 1000),
        ]:
            self._check_number(name, (int, float), "a number", low, high)
        for name in ("lm", "neural_lm"):
            if not isinstance(getattr(self, name), str | os.PathLike | None):
                raise UserError(f"search.{name} must be a path, not {getattr(self, name)!r}")
        if self.min_labels > self.max_labels:
            raise UserError("search.min_labels cannot be above search.max_labels")
        if self.hotword_weight is not None:
            self._check_number("hotword_weight", (int, float), "a number", 0, 100)

    def _check_number(self, name: str, types: tuple[type, ...], kind: str, low: int, high: int) -> None:
        value = getattr(self, name)
        if isinstance(value, bool) or not isinstance(value, types) or not low <= value <= high:  # type: ignore[arg-type,operator]
            raise UserError(f"search.{name} must be {kind} from {low} to {high}, not {value!r}")

    def check_fit(self, heads: Sequence[str]) -> None:
        """Refuse a search that these heads cannot run, or that would ignore an LM or hotwords."""
        fitting = fitting_searches(heads)
        if "whisper" in heads and self.name not in fitting:
            raise UserError(
                f"search={self.name} needs a CTC head, which Whisper lacks. Use greedy or attention."
            )
        if self.task is not None and "whisper" not in heads:
            raise UserError("search.task is for Whisper alone")
        if self.name not in fitting:
            missing = " and ".join(head for head in SEARCHES[self.name] if head not in heads)
            raise UserError(
                f"search={self.name} needs the {missing} head, which this model lacks. "
                f"Searches that fit it: {', '.join(fitting)}."
            )
        asked = [name for name in ("lm", "neural_lm", "hotwords") if getattr(self, name)]
        asked += ["nbest"] * (self.name == "refine" and self.nbest > 1)
        if asked and self.name in BEAMLESS:
            others = ", ".join(search for search in fitting if search not in BEAMLESS)
            raise UserError(f"search={self.name} cannot use search.{asked[0]}. Searches that can: {others}.")

    def in_use(self) -> list[str]:
        """The main settings that play a part in this search."""
        used = {
            ("beam",): self.name not in BEAMLESS,
            ("ctc_weight",): self.name in ("rescore", "joint", "refine"),
            ("passes", "threshold"): self.name == "refine",
            ("lm", "alpha", "beta"): self.lm,
            ("neural_lm", "neural_weight"): self.neural_lm,
            ("language",): self.language,
            ("task",): self.task,
        }
        return [name for names, wanted in used.items() if wanted for name in names]

    def updated(self, changes: Mapping[str, Any]) -> "SearchOptions":
        known = [field.name for field in fields(self)]
        for name in changes:
            if name not in known:
                raise unknown("search option", name, known)
        return replace(self, **changes)


def fitting_searches(heads: Sequence[str]) -> list[str]:
    if "whisper" in heads:
        return ["greedy", "attention"]  # Both run the label-by-label search.
    return [name for name, needed in SEARCHES.items() if all(head in heads for head in needed)]
