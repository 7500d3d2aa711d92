"""The model folder: a versioned config.json, safetensors weights and the tokenizer. It holds only data."""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from asrkit.errors import UserError
from asrkit.files import replacing, write_json
from asrkit.search.options import SearchOptions
from asrkit.text.normalize import Normalizer
from asrkit.text.tokenizers import Tokenizer, load_tokenizer

VERSION = 1
CONFIG, WEIGHTS = "config.json", "model.safetensors"
_SEARCH_FILES = ("lm", "neural_lm")


def find_folder(model: str | Path) -> Path:
    """The model folder that a model or run folder names."""
    for folder in (Path(model), Path(model) / "model"):
        if (folder / CONFIG).is_file():
            return folder
    if (Path(model) / "checkpoints").is_dir():
        raise UserError(f"{model}: this run has no model yet. Run its training command again to finish it.")
    if Path(model).is_file():
        raise UserError(f"{model}: a model is a folder, not a file. Give the run folder or its model/.")
    cause = f"it has no {CONFIG}" if Path(model).is_dir() else "there is no such folder"
    raise UserError(f"{model}: not a model or run folder: {cause}")


@contextmanager
def reading(folder: Path) -> Iterator[None]:
    """Whatever goes wrong in taking a folder's contents at their word is the folder's fault."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        cause = " ".join(" ".join(str(error).splitlines()[:2]).split())[:300]
        raise UserError(f"{folder}: the model is damaged: {type(error).__name__}: {cause}") from None


def read_config(folder: Path) -> dict[str, Any]:
    with reading(folder):
        config = json.loads((folder / CONFIG).read_bytes())
        if config.get("format") != "asrkit-model":
            raise UserError(f"{folder / CONFIG}: not an asrkit recogniser")
        if config["version"] > VERSION:
            raise UserError(f"{folder}: format version {config['version']} needs a newer asrkit")
        return config


def load_text_tools(model: str | Path) -> tuple[Normalizer, Tokenizer]:
    folder = find_folder(model)
    with reading(folder):
        return Normalizer(**read_config(folder)["normalizer"]), load_tokenizer(folder)


def write_folder(folder: Path, config: Mapping[str, Any], weights: bytes, tokenizer: Tokenizer) -> None:
    tokenizer.save(folder)
    with replacing(folder / WEIGHTS) as path:
        path.write_bytes(weights)
    # Last, so that a folder with a config is whole.
    write_json(folder / CONFIG, {"format": "asrkit-model", "version": VERSION, **config})


def stored_search(folder: Path, config: Mapping[str, Any]) -> dict[str, Any]:
    """The folder's default search, with the paths of its language models."""
    stored = dict(config["search"])
    for name in _SEARCH_FILES:
        if stored.get(name):
            stored[name] = str(folder / "search" / Path(stored[name]).name)
    return stored


def store_search(folder: Path, options: SearchOptions) -> None:
    """Make `options` the folder's default, with copies of its language models."""
    config, stored = read_config(folder), asdict(options)
    home = folder / "search"
    before = set(home.glob("*"))
    for name in _SEARCH_FILES:
        if not stored[name]:
            continue
        source = Path(stored[name])
        target = home / source.name
        if not (target.exists() and target.samefile(source)):
            # The old default stays whole until the new config is written.
            while target.exists():
                target = target.with_name(f"_{target.name}")
            home.mkdir(exist_ok=True)
            if source.is_dir():
                shutil.copytree(source, target, ignore=shutil.ignore_patterns("training"))
            else:
                shutil.copyfile(source, target)
        stored[name] = target.name
    write_json(folder / CONFIG, {**config, "search": stored})
    for name in _SEARCH_FILES:
        old = home / Path(config["search"].get(name) or "").name
        if old in before and old.name != stored[name]:
            shutil.rmtree(old) if old.is_dir() else old.unlink()
