"""The last stages of a run: build an LM, tune each search on the dev sets, and score them all."""

import json
import logging
from pathlib import Path
from typing import Any

from asrkit.data.corpus import Corpus
from asrkit.files import user_path, write_json, write_text
from asrkit.infer.evaluation import TestSet
from asrkit.infer.folder import store_search
from asrkit.infer.recognizer import Recognizer
from asrkit.infer.tuning import tunable, tune
from asrkit.lm.estimate import train_ngram
from asrkit.lm.text import LmText, in_units, read_text
from asrkit.report.results import describe_missing, describe_search, write_results
from asrkit.report.tables import search_table
from asrkit.search.options import SearchOptions, fitting_searches
from asrkit.train.corpora import Corpora
from asrkit.train.run_folder import RunFolder
from asrkit.train.settings import Settings
from asrkit.train.survey import spread, texts_of

log = logging.getLogger(__name__)

_TUNING_UTTERANCES = 500
_PRUNE_FROM_BYTES = 10_000_000


def _candidates(recognizer: Recognizer, settings: Settings, lm: str | None) -> dict[str, SearchOptions]:
    """The rows of the table, the cheapest first."""
    given = {name: value for name, value in settings["search"].items() if name not in ("name", "lm")}
    fitting, asked = fitting_searches(list(recognizer.model.heads)), settings["search"]["name"]
    rows = {}
    for name in fitting if asked == "all" else [asked]:
        ignored = ("neural_lm", "hotwords") if name == "greedy" and asked == "all" else ()
        rows[name] = recognizer.options(
            name, **{key: value for key, value in given.items() if key not in ignored}
        )
        if lm and name != "greedy" and (name in ("transducer", "beam", fitting[-1]) or asked != "all"):
            rows[f"{name}+lm"] = rows[name].updated({"lm": lm})
    return rows


def check_search(recognizer: Recognizer, settings: Settings) -> None:
    """Refuse now what would otherwise fail only after the training."""
    lm = settings["search"]["lm"]
    for options in _candidates(recognizer, settings, None if lm == "auto" else lm).values():
        recognizer.searcher(options)
    if lm == "auto" and settings["lm"]["text"]:
        read_text([settings["lm"]["text"]], recognizer.normalizer, settings["data"]["encoding"])


def _build_lm(recognizer: Recognizer, corpus: Corpus, settings: Settings, output: Path) -> str:
    options, normalizer = settings["lm"], recognizer.normalizer
    if options["text"]:
        text = read_text([options["text"]], normalizer, settings["data"]["encoding"])
        size = user_path(options["text"]).stat().st_size
    else:
        text = LmText(
            filter(None, texts_of(corpus, normalizer)),
            normalizer,
            list(texts_of(spread(corpus, 2000), normalizer)),
        )
        size = len(corpus) * len("".join(text.sample)) // len(text.sample)
    large, unit = size > _PRUNE_FROM_BYTES, text.natural_unit()
    order = (4 if large else 3) if options["order"] == "auto" else options["order"]
    prune = ([0, 0, 1][:order] if large else []) if options["prune"] == "auto" else options["prune"]
    counts = train_ngram(in_units(text.sentences, unit), output, order, prune)
    log.info(f"wrote {output}: a {unit} {order}-gram with {sum(counts):,} entries")
    return str(output)


def compare_searches(recognizer: Recognizer, corpora: Corpora, settings: Settings, run: RunFolder) -> str:
    """Every choice is made on the dev sets, and the best search there becomes the model's default."""
    results, asked = run.path / "results", {"lm": settings["lm"], "search": settings["search"]}
    record, table = results / "settings.json", results / "table.md"
    if record.exists() and table.exists() and json.loads(record.read_bytes()) == asked:
        log.info(f"{results} is already complete")
        return table.read_text(encoding="utf-8").rstrip()
    record.unlink(missing_ok=True)

    lm = settings["search"]["lm"]
    if lm == "auto":
        lm = _build_lm(
            recognizer, Corpus.concat(list(corpora.train.values())), settings, run.path / "lm" / "lm.arpa"
        )
    sample = TestSet(recognizer, spread(Corpus.concat(list(corpora.dev.values())), _TUNING_UTTERANCES))
    rows = _candidates(recognizer, settings, lm)
    if any(tunable(options, settings["search"]) for options in rows.values()):
        sample.keep_encoded()
    for name, options in rows.items():
        if plain := rows.get(options.name):
            options = options.updated({"ctc_weight": plain.ctc_weight})
        axes = tunable(options, settings["search"])
        rows[name] = tune(lambda each: sample.evaluate(each).score, options, axes).best if axes else options
        log.info(f"{name}: {describe_search(rows[name])}")

    found: dict[str, dict[str, Any]] = {name: {} for name in rows}
    errors = dict.fromkeys(rows, (0, 0))
    for set_name, corpus in {**corpora.dev, **corpora.test}.items():
        test = TestSet(recognizer, corpus)
        if len(rows) > 1:
            test.keep_encoded()
        if missing := recognizer.tokenizer.missing(test.references):
            log.warning(f"{set_name}: {describe_missing(missing)}")
        for name, options in rows.items():
            evaluation = test.evaluate(options)
            found[name][set_name] = write_results(evaluation, results / set_name / name)
            if set_name in corpora.dev:
                errors[name] = (
                    errors[name][0] + evaluation.score.counts().errors,
                    errors[name][1] + evaluation.score.chars.errors,
                )
    best = min(rows, key=errors.__getitem__)
    store_search(run.model, rows[best])
    text = search_table(found, best)
    write_text(table, text + "\n")
    write_json(record, asked)
    log.info(f"hypotheses, alignments and scores are in {results}")
    return text
