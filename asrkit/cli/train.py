"""asrkit train"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import yaml

from asrkit.errors import UserError
from asrkit.files import user_path

if TYPE_CHECKING:
    from asrkit.train.settings import Settings


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-cd", "--config-dir", type=Path, metavar="DIR", help="a folder of your own configs")
    parser.add_argument("-cn", "--config-name", default="train", metavar="NAME", help="its top config")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "examples: asrkit train recipe=demo; asrkit train data.train=PATH model=bilstm_ctc"
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="settings; --show lists them")
    parser.add_argument("-m", "--multirun", action="store_true", help="sweep over values such as seed=1,2")
    add_config_arguments(parser)
    parser.add_argument("--show", action="store_true", help="print the settings, and train nothing")


def run_folder(settings: "Settings", name: str | None, below: str = "") -> Path:
    """An automatic folder starts with `name`. One that the user has given is followed by `below`."""
    from asrkit.train.run_folder import automatic_folder

    if not settings["data"]["train"]:
        raise UserError("there is nothing to train on. Give data.train=PATH, or try recipe=demo.")
    if settings["run_dir"] == "auto":
        return Path(automatic_folder(settings, name))
    return user_path(settings["run_dir"]) / below


def run(args: argparse.Namespace, find_corpus: Callable[[], Path] | None = None) -> None:
    """`find_corpus` is how a recipe gets its corpus when the command line names none."""
    from asrkit.cli.hydra_settings import compose_settings, sweep

    recipe = {key: value for key, _, value in (each.partition("=") for each in args.overrides)}.get("recipe")
    finder = (lambda: Path("PATH")) if args.show else find_corpus
    runs = []
    # Every run of a sweep is checked before the first begins.
    for overrides, name in sweep(args.overrides) if args.multirun else [(args.overrides, "")]:
        settings = compose_settings(overrides, args.config_dir, args.config_name, finder)
        if args.show:
            print(yaml.safe_dump(settings, allow_unicode=True, sort_keys=False))
        else:
            runs.append(({**settings, "run_dir": str(run_folder(settings, recipe, name))}, name))

    for settings, name in runs:
        from asrkit.train.speech import train

        if table := train(settings):
            print(f"{name}\n\n{table}\n" if name else table, flush=True)
