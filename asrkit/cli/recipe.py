"""What a recipe's run.py calls: `asrkit train` with its overlay, and a download if it has one."""

import argparse
import sys
from collections.abc import Sequence
from functools import partial

from asrkit.cli import train
from asrkit.cli.main import plain_errors, with_home
from asrkit.data.download import download


def recipe_parser(name: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=f"Prepare, train, decode and score the {name} recipe.")
    train.add_arguments(parser)
    parser.epilog = f"example: python {sys.argv[0]} corpus=PATH run_dir=exp/{name}"
    return parser


def parse(parser: argparse.ArgumentParser) -> argparse.Namespace:
    return parser.parse_intermixed_args(with_home(sys.argv[1:]))


def run_recipe(name: str, urls: Sequence[str] = ()) -> None:
    parser = recipe_parser(name)
    if urls:
        parser.add_argument("--url", action="append", help="without corpus=, get its archives from here")
    args = parse(parser)
    args.overrides = [f"recipe={name}", *args.overrides]
    with plain_errors():
        train.run(args, partial(download, name, args.url or urls) if urls else None)
