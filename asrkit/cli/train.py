"""asrkit train"""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

import yaml

from asrkit.errors import UserError
from asrkit.files import user_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "examples: asrkit train recipe=demo; asrkit train data.train=PATH model=bilstm_ctc"
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="settings; --show lists them")
    parser.add_argument("-m", "--multirun", action="store_true", help="sweep over values such as seed=1,2")
    parser.add_argument("-cd", "--config-dir", type=Path, metavar="DIR", help="a folder of your own configs")
    parser.add_argument("-cn", "--config-name", default="train", metavar="NAME", help="its top config")
    parser.add_argument("--show", action="store_true", help="print the settings, and train nothing")


def run(args: argparse.Namespace, find_corpus: Callable[[], Path] | None = None) -> None:
    """`find_corpus` is how a recipe gets its corpus when the command line names none."""
    from asrkit.cli.hydra_settings import compose_settings, sweep
    from asrkit.train.run_folder import automatic_folder

    recipe = {key: value for key, _, value in (each.partition("=") for each in args.overrides)}.get("recipe")
    runs = []
    # Every run of a sweep is checked before the first begins.
    for overrides, name in sweep(args.overrides) if args.multirun else [(args.overrides, "")]:
        settings = compose_settings(overrides, args.config_dir, args.config_name)
        if args.show:
            print(yaml.safe_dump(settings, allow_unicode=True, sort_keys=False))
            continue
        if settings["corpus"] is None and "None::" in str(settings["data"]["train"]):
            if not find_corpus:
                raise UserError("this recipe needs to know where its corpus is: corpus=PATH")
            settings = compose_settings(
                [*overrides, f"corpus={find_corpus()}"], args.config_dir, args.config_name
            )
        if not settings["data"]["train"]:
            raise UserError("there is nothing to train on. Give data.train=PATH, or try recipe=demo.")
        automatic = settings["run_dir"] == "auto"
        folder = automatic_folder(settings, recipe) if automatic else user_path(settings["run_dir"]) / name
        runs.append(({**settings, "run_dir": str(folder)}, name))

    sys.path.append(str(Path.cwd()))  # For the user's own encoder.
    for settings, name in runs:
        from asrkit.train.speech import train

        if table := train(settings):
            print(f"{name}\n\n{table}\n" if name else table, flush=True)
