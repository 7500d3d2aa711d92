"""Tables for the terminal that are also Markdown."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

from rich.cells import cell_len

from asrkit.infer.tuning import Tuning


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """The first column is set left, the others right."""
    widths = [max(3, *map(cell_len, column)) for column in zip(header, *rows, strict=True)]

    def line(cells: Sequence[str]) -> str:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(cells, widths, strict=True)]
        padded = [cells[0] + gaps[0], *(gap + cell for gap, cell in zip(gaps[1:], cells[1:], strict=True))]
        return f"| {' | '.join(padded)} |"

    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    return "\n".join(map(line, [header, rule, *rows]))


def search_table(results: Mapping[str, Mapping[str, Mapping[str, Any]]], default: str) -> str:
    """A row a search, from {search: {set: its scores.json}}. Speed is that on the last set."""
    first = next(iter(results.values()))
    columns = [
        (name, rate)
        for name, scores in first.items()
        for rate in dict.fromkeys(["per"] if scores["headline"] == "per" else ["cer", scores["headline"]])
    ]
    rows = []
    for search, sets in results.items():
        last = list(sets.values())[-1]
        rates = [f"{100 * sets[name][rate]:.2f}" for name, rate in columns]
        speed = f"{last['audio_seconds'] / last['decoding_seconds']:.0f}"
        rows.append([search + " *" * (search == default), *rates, speed])
    header = ["search", *(f"{name} {rate.upper()} %" for name, rate in columns), "x real time"]
    return table(header, rows) + "\n\n* best on the dev set, and now the model's default"


def tuning_grid(tuning: Tuning) -> str:
    """Error rates with the last weight across. Points that were not tried are empty."""
    *down, across = tuning.axes
    best = tuple(getattr(tuning.best, name) for name in tuning.axes)
    rows = []
    for values in product(*(tuning.axes[name] for name in down)):
        points = [(*values, value) for value in tuning.axes[across]]
        cells = [
            f"{'*' * (point == best)}{100 * tuning.scores[point].counts().rate:.2f}"
            if point in tuning.scores
            else ""
            for point in points
        ]
        if any(cells):
            rows.append(
                [" ".join(f"{name}={value:g}" for name, value in zip(down, values, strict=True)), *cells]
            )
    corner = f"{tuning.best_score.headline.upper()} %"
    return table([corner, *(f"{across}={value:g}" for value in tuning.axes[across])], rows)
