"""Hugging Face networks as parts of the one model. transformers is imported only when one is built."""

from collections.abc import Callable, Mapping
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from asrkit.errors import UserError, unknown
from asrkit.models.layers import attend

# Each model_type that can be used, with the prefix of its classes in transformers.
FAMILIES = {"wav2vec2": "Wav2Vec2", "hubert": "Hubert", "wavlm": "WavLM", "whisper": "Whisper"}


def library(name: str) -> ModuleType:
    """A module of the `pretrained` extra."""
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        raise UserError(
            f"pretrained models need {error.name}, which is not installed. "
            "In asrkit's folder, run: pip install '.[pretrained]'"
        ) from None


def family_class(stored: Mapping[str, Any], part: str) -> Any:
    family = stored["model_type"]
    if family not in FAMILIES:
        raise unknown("kind of pretrained model", family, FAMILIES)
    library("transformers")
    return getattr(library(f"transformers.models.{family}.modeling_{family}"), FAMILIES[family] + part)


def architecture(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Only what describes the network. Other keys of a config can name code to fetch, such as kernels."""
    general = library("transformers").PretrainedConfig().to_dict().keys() - {"model_type"}
    own = family_class(stored, "Config")().to_dict().keys() - general
    return {key: value for key, value in stored.items() if key in own}


def _their_attention(_: Any, *inputs: Any, scaling: float, dropout: float, **__: Any) -> tuple[Tensor, None]:
    queries, keys, values, mask = inputs
    return attend(queries, keys, values, mask, scaling, dropout).transpose(1, 2), None


def make_config(stored: Mapping[str, Any]) -> Any:
    """For an encoder, whose attention is never causal."""
    transformers = library("transformers")
    transformers.AttentionInterface.register("asrkit", _their_attention)
    transformers.AttentionMaskInterface.register("asrkit", transformers.AttentionMaskInterface()["sdpa"])
    config = family_class(stored, "Config")(**architecture(stored))
    config._attn_implementation = "eager" if config.model_type == "wavlm" else "asrkit"
    return config


def unfilled(build: Callable[[Any], Any], config: Any) -> Any:
    """A module whose weights are about to be loaded, so no time goes into drawing them."""
    with torch.device("meta"):
        module = build(config)
    return module.to_empty(device="cpu")
