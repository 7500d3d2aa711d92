"""Starting from another model's weights."""

import logging
from collections.abc import Iterable

import torch

from asrkit.infer.recognizer import Recognizer
from asrkit.train.choices import Chooser

log = logging.getLogger(__name__)


def inherit_settings(source: Recognizer, chooser: Chooser) -> None:
    """Whatever is left to `auto` follows the source, and so does the kind of encoder."""
    config, model = source.model.config, chooser.settings["model"]
    if "_target_" not in model["encoder"] and model["encoder"]["type"] != config["encoder"]["type"]:
        log.info(f"taking the {config['encoder']['type']} encoder of {chooser.settings['init']}")
        model["encoder"] = dict(config["encoder"])
    transducer = config["heads"].get("transducer", {"weight": 0.0})
    chooser.fill("model", {"transducer_weight": transducer["weight"]})
    chooser.fill("model.transducer", transducer)
    if rest := 1 - transducer["weight"]:
        chooser.fill("model", {"ctc_weight": round(config["heads"]["ctc"]["weight"] / rest, 9)})
    chooser.fill("model.ctc", config["heads"]["ctc"])
    chooser.fill("model.frontend", config["frontend"])
    chooser.fill("model.encoder", config["encoder"])
    if "refine" in source.model.heads:
        model["decoder"].setdefault("refine", config["heads"]["refine"]["refine"])
    for name in {"attention", "refine"} & set(source.model.heads):
        chooser.fill("model.decoder", config["heads"][name])
    same_input = model["frontend"]["type"] == config["frontend"]["type"]
    if same_input and chooser.settings["data"]["phones"] == source.phones:
        chooser.fill("text", vars(source.normalizer))
        if chooser.settings["tokenizer"]["size"] == "auto":
            chooser.fill("tokenizer", {"kind": source.tokenizer.kind})


def _modules(names: Iterable[str]) -> str:
    """Weights' names, cut down to the parts that they belong to."""
    return ", ".join(dict.fromkeys(".".join(name.split(".")[:-1][:3]) for name in names)) or "nothing"


@torch.no_grad()
def transfer(source: Recognizer, target: Recognizer) -> None:
    """Copy every weight that fits, matching the heads' rows by token, and say what was and was not taken."""
    old, new = source.model.state_dict(), target.model.state_dict()
    columns = {token: column for column, token in enumerate(source.tokenizer.vocabulary.tokens)}
    # Capitals sound like small letters.
    columns = {token.swapcase(): column for token, column in columns.items()} | columns
    pairs = [
        (row, columns[token])
        for row, token in enumerate(target.tokenizer.vocabulary.tokens)
        if token in columns
    ]
    rows, old_rows = map(list, zip(*pairs, strict=True))
    by_token, taken = target.model.token_rows(), []
    for name, value in new.items():
        if name not in old or ".lm." in name:
            continue
        if name in by_token and old[name].shape[1:] == value.shape[1:]:
            value[rows] = old[name][old_rows]
        elif old[name].shape == value.shape:
            value.copy_(old[name])
        else:
            continue
        taken.append(name)
    log.info(f"taken from the initial model: {_modules(taken)}")
    log.info(f"starting afresh: {_modules(name for name in new if name not in taken and '.lm.' not in name)}")
    log.info(f"left unused: {_modules(name for name in old if name not in taken)}")
    log.info(f"{len(rows)} of {len(target.tokenizer)} tokens keep their rows")
