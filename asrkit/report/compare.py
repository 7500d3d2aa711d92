"""Pairing the results that runs and evaluations left in their folders."""

import json
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from asrkit.errors import UserError
from asrkit.report.outcome import CHOICE, SCORED, Outcome, read_lines_of
from asrkit.report.tables import describe_search
from asrkit.search.options import SearchOptions
from asrkit.text.scoring import Tally

log = logging.getLogger(__name__)

Value = TypeVar("Value")


def _read(file: Path, take: Callable[[Any], Value]) -> Value:
    try:
        return take(json.loads(file.read_bytes()))
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{file}: not a file that this version of asrkit wrote") from None


@dataclass
class _Stored:
    folder: Path

    def __post_init__(self) -> None:
        self.lines, self.unit = read_lines_of(self.folder)
        self.phones, self.normalization, self.options = _read(
            self.folder / "scores.json",
            lambda of: (of["headline"] == "per", of["normalization"], SearchOptions(**of["search"])),
        )
        # A model that writes capitals is scored like one that writes small letters.
        fold = str if "case kept" in self.normalization else str.lower
        self.references = {key: fold(line.reference) for key, line in self.lines.items()}

    def outcome(self, order: Sequence[str], lower: bool) -> Outcome:
        lines = [self.lines[key] for key in order]
        if lower and "case kept" not in self.normalization:
            lines = [
                n._replace(reference=n.reference.lower(), hypothesis=n.hypothesis.lower()) for n in lines
            ]
        tally = Tally([line.reference for line in lines], [line.hypothesis for line in lines], self.phones)
        return Outcome(
            lines, tally, self.unit, describe_search(self.options, private=True), self.normalization
        )


def _sets(source: Path) -> dict[str, _Stored]:
    """Of a run, its dev-chosen search on the test sets, or on the dev sets if it has none."""
    if (source / SCORED).is_file():
        return {"": _Stored(source)}
    for results in (source / "results", source):
        if (results / CHOICE).is_file():
            folders = _read(
                results / CHOICE, lambda of: [Path(n, of["search"]) for n in of["test"] or of["dev"]]
            )
            return {folder.parent.name: _Stored(results / folder) for folder in folders}
    if not source.is_dir():
        raise UserError(f"{source}: {'not a folder' if source.exists() else 'no such folder'}")
    if any((source / name).exists() for name in ("scores.json", "results/table.md", "table.md")):
        cause = "these results are unfinished, or from an earlier asrkit that did not keep the references"
    else:
        cause = "has no results"
    raise UserError(f"{source}: {cause}. Run `asrkit evaluate MODEL DATA -o DIR`, and compare DIR.")


def _difference(one: _Stored, other: _Stored) -> str:
    both = f"{one.folder} and {other.folder}"
    if lone := one.lines.keys() ^ other.lines.keys():
        return (
            f"{both} are different test sets: they have {len(one.lines)} and {len(other.lines)} utterances, "
            f"and only one has '{min(lone)}'. Evaluate both on the same data."
        )
    keys = [key for key, text in one.references.items() if other.references[key] != text]
    texts = " and ".join(repr(each.lines[keys[0]].reference[:200]) for each in (one, other))
    message = f"{both} have different references for {len(keys)} utterances. '{keys[0]}' is {texts}."
    if one.normalization != other.normalization:
        message += f" The models normalise text differently: {one.normalization}; and {other.normalization}."
    return message


def paired(sources: Sequence[Path]) -> Iterator[tuple[str, list[Outcome]]]:
    """Each set that all the sources have, with their outcomes in one order. Sets go by content, not name."""
    first, *others = everything = [_sets(source) for source in sources]
    common = []
    for name, stored in first.items():
        twins = [[(name, stored)]] + [
            [(its, each) for its, each in other.items() if each.references == stored.references]
            for other in others
        ]
        if all(twins):
            common.append([next((t for t in found if t[0] == name), found[0]) for found in twins])
    if not common:
        name, stored = next(iter(first.items()))
        lacking = next(o for o in others if all(e.references != stored.references for e in o.values()))
        nearest = max(lacking.values(), key=lambda each: len(each.lines.keys() & stored.lines.keys()))
        raise UserError(_difference(stored, nearest))
    used = {each.folder for row in common for _, each in row}
    for folder in (each.folder for sets in everything for each in sets.values() if each.folder not in used):
        log.warning(f"left out {folder}: the others do not all have this set, with these references")
    for row in common:
        order, lower = list(row[0][1].lines), len({each.normalization for _, each in row}) > 1
        yield next((name for name, _ in row if name), "test"), [each.outcome(order, lower) for _, each in row]
