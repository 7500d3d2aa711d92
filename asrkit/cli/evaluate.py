"""asrkit evaluate"""

import argparse
import json
from pathlib import Path

from asrkit.cli.decoding import add_corpus_arguments, load_with_corpus
from asrkit.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_corpus_arguments(parser, "DATA", "test")
    parser.add_argument(
        "-o", "--output", type=Path, metavar="DIR", help="for hypotheses, alignments, scores and report.html"
    )
    parser.add_argument("--json", action="store_true", help="print the scores as JSON")


def run(args: argparse.Namespace) -> None:
    arguments, recognizer, options, corpus = load_with_corpus(args)
    from asrkit.infer.evaluation import TestSet
    from asrkit.report.curves import read_curves
    from asrkit.report.page import write_page
    from asrkit.report.results import scores, set_view, summary, write_results

    if args.output and args.output.is_file():
        raise UserError(f"{args.output} is a file, and -o takes a folder")
    if args.output:
        args.output.mkdir(parents=True, exist_ok=True)  # A folder that cannot be made is better found now.
    evaluation = TestSet(recognizer, corpus).evaluate(options)
    if args.output:
        model, data = (Path(path).resolve() for path in arguments.paths)
        folder = model.parent if model.name == "model" and (model.parent / "run.json").exists() else model
        shown = set_view(data.name, *write_results(evaluation, args.output), recognizer, corpus)
        write_page(args.output / "report.html", folder.name, [shown], curves=read_curves(folder))
    print(json.dumps(scores(evaluation), ensure_ascii=False) if args.json else summary(evaluation))
