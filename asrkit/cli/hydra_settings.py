"""Composing a run's settings with Hydra, from overrides as people type them."""

import re
import shutil
import sys
from codecs import BOM_UTF8
from collections.abc import Callable, Sequence
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from asrkit.cli.decoding import read_hotwords
from asrkit.errors import UserError, unknown
from asrkit.train.settings import OPEN_SECTIONS, PATH_KEYS, Settings, check, flatten

PACKAGE = Path(__file__).parents[1]
# In a wheel conf/ is inside the package; in a checkout it is beside it.
BUILT_IN = PACKAGE / "conf" if (PACKAGE / "conf").is_dir() else PACKAGE.parent / "conf"

OmegaConf.register_new_resolver("package", lambda path: str(PACKAGE / path), replace=True)


def _quoted(text: str) -> str:
    literal = re.sub(r"(\\*)\$\{", r"\1\1\\${", text)
    return QuotedString(literal, Quote.single).with_quotes()


def _split(override: str) -> tuple[str, str]:
    key, mark, value = override.partition("=")
    if not mark or not re.fullmatch(r"\+{0,2}[\w.@/-]+", key):
        raise UserError(f"'{override}' is not of the form key=value, as in data.train={override}")
    return ("search.name" if key == "search" else key), value


def _in_hydra_syntax(key: str, value: str) -> str:
    """Hydra's grammar rejects much that paths hold, and would read the folder 1e3 as a number."""
    bare = key.lstrip("+")
    adds = (key != bare and "." in bare) or bare.startswith(("search.", "model.encoder._target_"))
    key = f"++{bare}" if adds else key  # Whether or not the key is there already.
    if bare in PATH_KEYS and value != "null" and not re.fullmatch(r"""(["']).*\1""", value):
        if not re.fullmatch(r"\[.*\]", value) or Path(value).exists():
            return f"{key}={_quoted(value)}"
        items = re.findall(r"""\s*(?:"(.*?)"|'(.*?)'|([^,]+?))\s*(?:,|$)""", value[1:-1])
        return f"{key}=[{','.join(_quoted(''.join(item)) for item in items)}]"
    try:
        plain = not OverridesParser.create().parse_override(f"{key}={value}").is_sweep_override()
    except HydraException:
        plain = False
    return f"{key}={value if plain else _quoted(value)}"


def sweep(overrides: Sequence[str]) -> list[tuple[list[str], str]]:
    """The overrides of each run of a sweep, with a name made of those that vary."""
    axes = []
    for key, value in map(_split, overrides):
        values = [value]
        if key.lstrip("+") in PATH_KEYS:
            whole = Path(value).exists() or key == "run_dir" or value.startswith(("[", "'", '"'))
            values = values if whole else value.split(",")
        elif (parsed := _parse(key, value)).is_sweep_override():
            values = list(parsed.sweep_string_iterator())
        axes.append([f"{key}={each}" for each in values])
    runs = []
    for number, chosen in enumerate(product(*axes)):
        varying = [each for each, axis in zip(chosen, axes, strict=True) if len(axis) > 1]
        runs.append((list(chosen), re.sub(r"[^\w.=,-]+", "_", ",".join([str(number), *varying]))[:120]))
    return runs


def _parse(key: str, value: str) -> Any:
    try:
        return OverridesParser.create().parse_override(f"{key}={value}")
    except HydraException:
        raise UserError(f"{key}={value}: not a value or a sweep that Hydra can read") from None


def compose_settings(
    overrides: Sequence[str],
    config_dir: Path | None = None,
    config_name: str = "train",
    find_corpus: Callable[[], object] | None = None,
) -> Settings:
    """Checked settings. A config in `config_dir` takes the place of a built-in one of the same name.

    `find_corpus` is asked if a recipe refers to `corpus`, and nothing sets it.
    """
    pairs = list(map(_split, overrides))
    with TemporaryDirectory() as merged:
        shutil.copytree(BUILT_IN, merged, dirs_exist_ok=True, copy_function=shutil.copyfile)
        known = _compose(merged, "train", [])
        if config_dir:
            _overlay(config_dir, Path(merged))
        groups = {
            folder.name: sorted(f.stem for f in folder.glob("*.yaml"))
            for folder in Path(merged).iterdir()
            if folder.is_dir()
        }
        chosen = {key: value for key, value in pairs if key.lstrip("+") in groups}
        pairs = [pair for pair in pairs if pair[0] not in chosen]
        if chosen.get("recipe") == "null":  # The default, which Hydra does not take as an override.
            del chosen["recipe"]
        for key, value in chosen.items():
            if value not in groups[key.lstrip("+")] and (key, value) != ("tuned", "null"):
                raise unknown(key.lstrip("+"), value, groups[key.lstrip("+")])
        # To Hydra, an empty list is no choice.
        choices = [f"{key}={'[]' if value == 'null' else value}" for key, value in chosen.items()]
        keys = dict(flatten(_compose(merged, config_name, choices)))
        for key, _ in pairs:
            exists = any(f"{other}.".startswith(f"{key}.") for other in keys)
            if not exists and not key.startswith(("+", "search.", "model.encoder._target_")):
                section = key.rpartition(".")[0]
                error = unknown("setting", key, [k for k in keys if k.startswith(f"{section}.")] or keys)
                raise (
                    UserError(f"{error} If it is a new key, write +{key}.")
                    if key.startswith(OPEN_SECTIONS)
                    else error
                )
        given = keys | dict(pairs)
        if given.get("corpus") in (None, "null") and any(
            "${corpus}" in str(value) for value in given.values()
        ):
            if not find_corpus:
                raise UserError("this recipe needs to know where its corpus is: corpus=PATH")
            pairs.append(("corpus", str(find_corpus())))
        typed = [_in_hydra_syntax(*pair) for pair in pairs]
        settings = _compose(merged, config_name, choices + typed, resolve=True)
    if isinstance(hotwords := settings["search"].get("hotwords"), str):
        settings["search"]["hotwords"] = read_hotwords(hotwords)
    check(settings, known)
    return settings


def _overlay(config_dir: Path, merged: Path) -> None:
    if not config_dir.is_dir():
        raise UserError(f"{config_dir}: no such folder")
    for file in [*config_dir.glob("*.yaml"), *config_dir.glob("*/*.yaml")]:
        try:
            yaml.safe_load(content := file.read_bytes())
        except yaml.YAMLError as error:
            raise UserError(f"{file}: not valid YAML: {' '.join(str(error).split())}") from None
        target = merged / file.relative_to(config_dir)
        target.parent.mkdir(exist_ok=True)
        if (
            file.parent != config_dir
            and file.parent.name in ("recipe", "tuned")
            and b"@package" not in content
        ):
            content = b"# @package _global_\n" + content.removeprefix(BOM_UTF8)  # Else Hydra would nest it.
        target.write_bytes(content)
    sys.path.append(str(config_dir.resolve()))  # For an encoder that lives beside its config.


def _compose(folder: str, name: str, overrides: list[str], resolve: bool = False) -> Settings:
    try:
        with initialize_config_dir(folder, version_base="1.3"):
            config = compose(name, overrides)
        return cast(Settings, OmegaConf.to_container(config, resolve=resolve, throw_on_missing=resolve))
    except MissingMandatoryValue as error:
        raise UserError(f"{error.full_key} needs a value") from None
    except (HydraException, OmegaConfBaseException) as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise UserError(f"the settings cannot be composed: {cause}") from None
