"""What every search returns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(slots=True)
class Word:
    """A recognised word. Times are in seconds; confidence is between 0 and 1."""

    word: str
    start: float
    end: float
    confidence: float


class _Words:
    """A list of words that may be given as a function, which then runs when they are first read."""

    def __get__(self, hypothesis: Any, owner: Any = None) -> list[Word]:
        if hypothesis is None:
            return list  # type: ignore[return-value]  # The field's default.
        if callable(hypothesis._words):
            hypothesis._words = hypothesis._words()
        return hypothesis._words

    def __set__(self, hypothesis: Any, words: list[Word] | Callable[[], list[Word]]) -> None:
        hypothesis._words = words


@dataclass
class Hypothesis:
    """One entry of an n-best list.

    `scores` has each scorer's part in natural logs, weight included, so the parts add up to `score`.
    """

    text: str
    tokens: list[int]
    score: float
    scores: dict[str, float]
    words: _Words = _Words()
