"""Checking the settings of a run before any work is done."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from math import inf, isfinite
from typing import Any

from asrkit.errors import UserError, unknown
from asrkit.search.options import SEARCHES, SearchOptions
from asrkit.text.normalize import CASES, PUNCTUATION
from asrkit.text.tokenizers import KINDS

Settings = dict[str, Any]


@dataclass(frozen=True)
class Rule:
    wanted: str
    holds: Callable[[Any], bool]

    def __or__(self, other: "Rule") -> "Rule":
        return Rule(f"{self.wanted} or {other.wanted}", lambda value: self.holds(value) or other.holds(value))


def _number(wanted: str, low: float, high: float, kinds: tuple[type, ...] = (int, float)) -> Rule:
    return Rule(wanted, lambda value: type(value) in kinds and isfinite(value) and low <= value <= high)


def _one_of(*choices: object) -> Rule:
    names = [str(choice).lower() if choice is not None else "null" for choice in choices]
    return Rule(", ".join(names), lambda value: any(value == c and type(value) is type(c) for c in choices))


def _list_of(rule: Rule, least: int = 1, most: float = inf) -> Rule:
    count = f"{least} values, each" if least == most else "values, each"
    return Rule(
        f"a list of {count} {rule.wanted}",
        lambda value: isinstance(value, list) and least <= len(value) <= most and all(map(rule.holds, value)),
    )


AUTO, NULL, FLAG = _one_of("auto"), _one_of(None), _one_of(True, False)
TEXT = Rule("a path", lambda value: isinstance(value, str) and value != "")
PATHS = TEXT | _list_of(TEXT) | NULL
COUNT, WHOLE = (
    _number("a whole number above 0", 1, 2**31, (int,)),
    _number("a whole number from 0", 0, 2**31, (int,)),
)
POSITIVE, SIZE = _number("a number above 0", 1e-12, inf), _number("a number from 0", 0, inf)
SHARE, DROP = _number("a number from 0 to 1", 0, 1), _number("a number from 0 to 0.9", 0, 0.9)

_RULES = {
    "run_dir": TEXT,
    "seed time_masks band_masks history": WHOLE,
    "init corpus noise reverb fusion_lm text lm neural_lm": TEXT | NULL,
    "train dev test": PATHS,
    "weights": _list_of(POSITIVE) | NULL,
    "dev_share": _number("a number from 0.001 to 0.5", 0.001, 0.5),
    "encoding": Rule("a name such as utf-8", TEXT.holds),
    "phones bidirectional": FLAG,
    "max_seconds clip": POSITIVE,
    "batch_seconds lr max_epochs": POSITIVE | AUTO,
    "workers reach": WHOLE | AUTO,
    "cache_gb gain_db weight_decay minutes model.frontend.warp": SIZE,
    "case": _one_of(*CASES, "auto"),
    "punctuation": _one_of(*PUNCTUATION, "auto"),
    "kind": _one_of(*KINDS, "auto"),
    "size dim layers heads ff kernel channels stride sample_rate mels order": COUNT | AUTO,
    "accumulate_grad_batches num_nodes model.frontend.height model.frontend.repeat": COUNT | AUTO,
    "speeds": _list_of(_number("from 0.5 to 2", 0.5, 2)),
    "time_width band_width noise_probability reverb_probability warmup": SHARE,
    "snr_db": _list_of(_number("from -30 to 100", -30, 100), 2, 2),
    "average log_every_n_steps": COUNT,
    "max_steps": COUNT | NULL,
    "prune": _list_of(WHOLE, 0) | AUTO,
    "ctc_weight transducer_weight": SHARE | AUTO,
    "model.transducer.predictor": _one_of("stateless", "lstm", "auto"),
    "model.transducer.context model.transducer.band": COUNT | AUTO,
    "dropout intermediate": DROP | AUTO,
    "consistency": SIZE | AUTO,
    "self_condition center": FLAG | AUTO,
    "layer_drop smoothing": DROP,
    "model.decoder.refine": _one_of("mask", "edit"),
    "model.finetune": _one_of("lora", "full", "frozen"),
    "model.lora_rank": _number("a whole number from 1 to 1024", 1, 1024, (int,)),
    "model.unfreeze": SHARE,
    "model.gradient_checkpointing": FLAG,
    "model.language": Rule("a language such as de or German ('no' needs its quotes)", TEXT.holds),
    "model.task": _one_of("transcribe", "translate"),
    "optim.name": _one_of("muon", "adamw"),
    "search.name": _one_of("all", *SEARCHES),
}
# By a setting's last name, or by its whole name where that is ambiguous.
RULES = {name: rule for names, rule in _RULES.items() for name in names.split()}
PATH_KEYS = {
    *("run_dir", "init", "corpus", "data.train", "data.dev", "data.test", "augment.noise", "augment.reverb"),
    *("model.fusion_lm", "lm.text", "search.lm", "search.neural_lm", "search.hotwords"),
}
# Sections that end in a constructor, which judges the keys that it is given.
OPEN_SECTIONS = ("model.encoder.", "model.decoder.", "model.frontend.", "trainer.", "search.")
_FINE_TUNING = ("encoder.type", "finetune", "lora_rank", "unfreeze", "gradient_checkpointing", "dropout")
# A pretrained model has its shape already, and only these settings under `model`.
PRETRAINED_KEYS = {"wav2vec2": _FINE_TUNING, "whisper": (*_FINE_TUNING, "language", "task")}


def flatten(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def check(settings: Settings, known: Mapping[str, Any]) -> None:
    """`known` is the built-in settings, which say what keys there are."""
    keys, given = dict(flatten(known)), dict(flatten(settings))
    if own := PRETRAINED_KEYS.get(str(given.get("model.encoder.type"))):
        keys = {key: None for key in keys if not key.startswith("model.")}
        keys |= dict.fromkeys(f"model.{name}" for name in own)
        for key, value in given.items():
            # Their frames are 20 ms apart, which is what a recipe asks for with a stride of 2.
            if key.startswith("model.") and key not in keys and (key, value) != ("model.encoder.stride", 2):
                raise UserError(
                    f"{key} does not apply to a pretrained model. These do: {', '.join(own[1:])}."
                )
    for key, value in given.items():
        if any(other.startswith(f"{key}.") for other in keys):
            raise UserError(f"{key} is a group of settings; it cannot be set to {value!r}")
        if key not in keys and not key.startswith(OPEN_SECTIONS):
            raise unknown("setting", key, keys)
        theirs = key.startswith("model.encoder.") and "model.encoder._target_" in given
        rule = RULES.get(key) or RULES.get(key.rpartition(".")[2])
        if rule and not theirs and not rule.holds(value):
            hint = ". To sweep over values, add -m." if isinstance(value, str) and "," in value else ""
            raise UserError(f"{key} must be {rule.wanted}, not {value!r}{hint}")
    for key in keys.keys() - given.keys():
        if not key.startswith("model.encoder."):
            raise UserError(f"the setting {key} is missing")
    if "encoder" not in settings["model"]:
        raise UserError("this model has no encoder. Try model=conformer.")
    SearchOptions().updated({name: value for name, value in settings["search"].items() if name != "name"})


def as_list(value: str | list[str] | None) -> list[str]:
    return [value] if isinstance(value, str) else value or []
