"""What every search returns."""

from dataclasses import dataclass, field


@dataclass(slots=True)
class Word:
    """A recognised word. Times are in seconds; confidence is between 0 and 1."""

    word: str
    start: float
    end: float
    confidence: float


@dataclass
class Hypothesis:
    """One entry of an n-best list.

    `scores` has each scorer's part in natural logs, weight included, so the parts add up to `score`.
    """

    text: str
    tokens: list[int]
    score: float
    scores: dict[str, float]
    words: list[Word] = field(default_factory=list)
