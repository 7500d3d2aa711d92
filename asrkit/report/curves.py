"""The figures that a run logged while it trained."""

import csv
import math
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from asrkit.files import read_lines


def read_curves(run_dir: Path) -> dict[str, list[tuple[int, float]]]:
    """Each column's finite values, by step. A resumed run replaces what was logged after its checkpoint."""
    launches = {
        int(first): file
        for file in run_dir.glob("logs/from-step-*/metrics.csv")
        if (first := file.parent.name.removeprefix("from-step-")).isdecimal()
    }
    starts = sorted(launches)
    curves: dict[str, dict[int, float]] = defaultdict(dict)
    for start, end in zip(starts, [*starts[1:], math.inf], strict=False):
        # A kill can leave half a line at the end.
        for row in csv.DictReader(line for line in read_lines(launches[start]) if line.endswith("\n")):
            step = row.pop("step", None)
            for name, cell in row.items():
                with suppress(ValueError, TypeError):  # A row has only some of the columns.
                    if int(step or "") <= end and math.isfinite(value := float(cell)):
                        curves[name][int(step or "")] = value
    return {name: sorted(values.items()) for name, values in curves.items()}
