"""Error rates: the fewest edits that turn each reference into its hypothesis, over the references' length."""

import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from rapidfuzz.distance import Levenshtein

from asrkit.errors import UserError
from asrkit.text.scripts import characters, count_unspaced, mixed_units

_UNIT_NAMES = {"wer": "words", "cer": "characters", "mer": "characters and words", "per": "phones"}
_STRAY_SHARE = 0.02  # Less of a script than this, such as a few names, does not make a text mixed.
_LONG = 5000  # From this length, searching a band that widens beats filling the whole table.


@dataclass(frozen=True)
class Counts:
    hits: int = 0
    substitutions: int = 0
    deletions: int = 0
    insertions: int = 0

    @property
    def errors(self) -> int:
        return self.substitutions + self.deletions + self.insertions

    @property
    def length(self) -> int:
        """The number of units in the references."""
        return self.hits + self.substitutions + self.deletions

    @property
    def rate(self) -> float:
        """A fraction. Where the references are all empty it is the number of insertions, as in jiwer."""
        return self.errors / max(self.length, 1)

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(
            self.hits + other.hits,
            self.substitutions + other.substitutions,
            self.deletions + other.deletions,
            self.insertions + other.insertions,
        )

    def as_dict(self) -> dict[str, int]:
        return {**asdict(self), "errors": self.errors, "length": self.length}


@dataclass(frozen=True)
class Score:
    """The counts of a set of utterances. The scores of its parts add up to it."""

    words: Counts = Counts()
    chars: Counts = Counts()
    mixed: Counts = Counts()
    utterances: int = 0
    wrong_utterances: int = 0
    unspaced: int = 0  # Reference characters in scripts without spaces, such as Chinese.
    phones: bool = False

    def __add__(self, other: "Score") -> "Score":
        return Score(
            self.words + other.words,
            self.chars + other.chars,
            self.mixed + other.mixed,
            self.utterances + other.utterances,
            self.wrong_utterances + other.wrong_utterances,
            self.unspaced + other.unspaced,
            self.phones or other.phones,
        )

    @property
    def headline(self) -> str:
        """The rate that suits the references: "wer", "cer", "mer" (mixed) or "per" (phones)."""
        if self.phones:
            return "per"
        share = self.unspaced / max(self.mixed.length, 1)
        return "wer" if share < _STRAY_SHARE else "cer" if share > 1 - _STRAY_SHARE else "mer"

    def counts(self, name: str | None = None) -> Counts:
        """The counts behind a rate; by default, the headline."""
        return {"wer": self.words, "per": self.words, "cer": self.chars, "mer": self.mixed}[
            name or self.headline
        ]

    def as_dict(self) -> dict[str, Any]:
        rates = {name: self.counts(name).rate for name in ("wer", "cer", "mer", self.headline)}
        return {
            **rates,
            "headline": self.headline,
            "words": self.words.as_dict(),
            "chars": self.chars.as_dict(),
            "mixed": self.mixed.as_dict(),
            "utterances": self.utterances,
            "wrong_utterances": self.wrong_utterances,
        }

    def summary(self) -> str:
        """A line for each rate that means something for this text, the headline first."""
        lines = []
        for name in [self.headline, *(["cer"] if self.headline in ("wer", "mer") else [])]:
            counts = self.counts(name)
            lines.append(
                f"{name.upper()} {100 * counts.rate:.2f} %  ({counts.errors} errors in {counts.length} "
                f"{_UNIT_NAMES[name]}: {counts.substitutions} substitutions, {counts.deletions} deletions, "
                f"{counts.insertions} insertions)"
            )
        return "\n".join([*lines, f"{self.wrong_utterances} of {self.utterances} utterances have errors"])


def score(references: Sequence[str], hypotheses: Sequence[str], phones: bool = False) -> Score:
    """Compare normalised texts, pair by pair."""
    if isinstance(references, str) or isinstance(hypotheses, str) or len(references) != len(hypotheses):
        raise UserError("scoring takes a list of references and a list of as many hypotheses")
    words, wrong = _count(references, hypotheses, str.split)
    chars, _ = _count(references, hypotheses, characters)
    unspaced = 0 if phones else sum(map(count_unspaced, references))
    mixed = words
    if unspaced or (not phones and any(map(count_unspaced, hypotheses))):
        mixed, wrong = _count(references, hypotheses, mixed_units)
    return Score(words, chars, mixed, len(references), wrong, unspaced, phones)


def _count(
    references: Iterable[str], hypotheses: Iterable[str], units: Callable[[str], Sequence[str]]
) -> tuple[Counts, int]:
    """The edits in all, and how many pairs have any. RapidFuzz is the aligner inside jiwer."""
    length = wrong = 0
    edits = {"replace": 0, "delete": 0, "insert": 0}
    for reference, hypothesis in zip(references, hypotheses, strict=True):
        expected = units(reference)
        length += len(expected)
        if reference != hypothesis:
            hint = 64 if len(expected) > _LONG else None
            steps = Levenshtein.editops(expected, units(hypothesis), score_hint=hint).as_list()
            wrong += bool(steps)
            for step in steps:
                edits[step[0]] += 1
    hits = length - edits["replace"] - edits["delete"]
    return Counts(hits, edits["replace"], edits["delete"], edits["insert"]), wrong


def alignment(reference: str, hypothesis: str, width: int = 120) -> str:
    """REF and HYP lines in columns, over a line that marks each S, D and I. Long texts wrap at `width`."""
    import jiwer  # Here, so that plain scoring starts without it.

    aligned = jiwer.process_words(" ".join(mixed_units(reference)), " ".join(mixed_units(hypothesis)))
    blocks: list[list[list[str]]] = [[["REF:", "HYP:", "    "]]]
    used = 4
    for chunk in aligned.alignments[0]:
        expected = aligned.references[0][chunk.ref_start_idx : chunk.ref_end_idx]
        found = aligned.hypotheses[0][chunk.hyp_start_idx : chunk.hyp_end_idx]
        mark = "" if chunk.type == "equal" else chunk.type[0].upper()
        for ref, hyp in zip(expected or [""] * len(found), found or [""] * len(expected), strict=True):
            size = max(_width(ref), _width(hyp), 1)
            if used > 4 and used + 1 + size > width:
                blocks.append([blocks[0][0]])
                used = 4
            cells = (ref or "*" * size, hyp or "*" * size, mark)
            blocks[-1].append([cell + " " * (size - _width(cell)) for cell in cells])
            used += 1 + size
    return "\n".join(" ".join(row).rstrip() for block in blocks for row in zip(*block, strict=True))


def _width(text: str) -> int:
    """Terminal columns: two for a Chinese character, none for a combining mark."""
    if text.isascii():
        return len(text)
    shown = [char for char in text if unicodedata.category(char) not in ("Mn", "Me", "Cf")]
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in shown)
