"""The files that an evaluation leaves."""

import json
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

from asrkit.files import write_json, write_text
from asrkit.infer.evaluation import Evaluation
from asrkit.report.formats import record
from asrkit.search.options import SearchOptions
from asrkit.text.scoring import alignment


def describe_search(options: SearchOptions) -> str:
    """As it would be typed, without the settings that play no part."""
    names = ["beam"] * (options.name != "greedy") + ["ctc_weight"] * (options.name in ("rescore", "joint"))
    names += ["lm", "alpha", "beta"] * bool(options.lm) + ["neural_lm", "neural_weight"] * bool(
        options.neural_lm
    )
    names += ["language"] * bool(options.language) + ["task"] * bool(options.task)
    return " ".join(
        [f"search={options.name}", *(f"search.{name}={getattr(options, name)}" for name in names)]
    )


def describe_missing(missing: Counter[str]) -> str:
    listed = ", ".join(f"{unit!r} ({count})" for unit, count in missing.most_common(20))
    more = f" and {len(missing) - 20} more" if len(missing) > 20 else ""
    return f"in the references but not in the model's vocabulary: {listed}{more}"


def summary(evaluation: Evaluation) -> str:
    test = evaluation.test
    lines = [evaluation.score.summary()]
    for language, score in evaluation.by_language.items():
        lines.append(f"{language}: {score.summary().splitlines()[0]}")
    lines += [f"text: {test.recognizer.normalizer.describe()}", describe_search(evaluation.options)]
    if test.missing:
        lines.append(describe_missing(test.missing))
    if test.unreadable:
        lines.append(f"{len(test.unreadable)} unreadable, counted as errors")
    return "\n".join(lines)


def scores(evaluation: Evaluation) -> dict[str, Any]:
    test = evaluation.test
    return {
        **evaluation.score.as_dict(),
        "languages": {name: score.as_dict() for name, score in evaluation.by_language.items()},
        "normalization": test.recognizer.normalizer.describe(),
        "search": asdict(evaluation.options),
        "missing_from_vocabulary": test.missing,
        "unreadable": test.unreadable,
        "audio_seconds": float(test.corpus.durations.sum()),
        "decoding_seconds": evaluation.seconds,
    }


def write_results(evaluation: Evaluation, folder: Path) -> dict[str, Any]:
    """Returns what scores.json holds."""
    test = evaluation.test
    ids = test.corpus.column("id").to_pylist()
    lines = (
        json.dumps(record(*pair), ensure_ascii=False) + "\n"
        for pair in zip(ids, evaluation.transcripts, strict=True)
    )
    write_text(folder / "hypotheses.jsonl", "".join(lines))
    rows = zip(ids, test.references, evaluation.hypotheses, strict=True)
    write_text(
        folder / "alignments.txt", "".join(f"{id}\n{alignment(ref, hyp)}\n\n" for id, ref, hyp in rows)
    )
    write_text(folder / "summary.txt", summary(evaluation) + "\n")
    figures = scores(evaluation)
    write_json(folder / "scores.json", figures)
    return figures
