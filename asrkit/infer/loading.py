"""From a model's name or folder to a recogniser."""

from pathlib import Path
from pydoc import locate

import safetensors.torch
import torch

from asrkit.errors import UserError
from asrkit.infer import folder as store
from asrkit.infer.recognizer import Recognizer
from asrkit.models.hardware import choose_device
from asrkit.models.model import ENCODERS, Builder, Model


def import_encoder(target: str) -> Builder:
    """The class at a dotted name that the user, never a model folder, has given."""
    found = locate(target)
    if not callable(found):
        raise UserError(f"the encoder '{target}' cannot be imported. Is its module on PYTHONPATH?")
    return found


def load(
    model: str | Path, device: str | torch.device | None = None, encoder: Builder | str | None = None
) -> Recognizer:
    """Load a model folder or a run folder, onto a GPU if there is one.

    A model with the user's own encoder needs that class, or its dotted name, as `encoder`.
    """
    folder = store.find_folder(model)
    config, where = store.read_config(folder), choose_device(device)
    normalizer, tokenizer = store.load_text_tools(folder)
    with store.reading(folder):
        kind = config["model"]["encoder"]["type"]
        if kind not in ENCODERS and encoder is None:
            raise UserError(
                f"{folder}: the encoder '{kind}' is not part of asrkit, and a model folder cannot import code. "
                f"If you trust it, add encoder={kind} to the command, or pass its class to load() as `encoder`."
            )
        builder = import_encoder(encoder) if isinstance(encoder, str) else encoder
        network = Model(config["model"], len(tokenizer), builder)
        network.load_state_dict(safetensors.torch.load_file(folder / store.WEIGHTS))
        search = store.stored_search(folder, config)
        return Recognizer(
            network.to(where).eval(), normalizer, tokenizer, config["phones"], config["languages"], search
        )
