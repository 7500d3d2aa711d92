"""From a model's name or folder to a recogniser."""

import sys
from pathlib import Path
from pydoc import ErrorDuringImport, locate

import safetensors.torch
import torch

from asrkit.errors import UserError, unknown
from asrkit.files import user_path
from asrkit.infer import folder as store
from asrkit.infer.hub import find_pretrained
from asrkit.infer.pretrained import convert
from asrkit.infer.recognizer import Recognizer
from asrkit.models.hardware import choose_device, has_fast_bfloat16
from asrkit.models.model import ENCODERS, Builder, Model
from asrkit.models.packed import pack_linears
from asrkit.text.normalize import Normalizer
from asrkit.text.tokenizers import Tokenizer

DTYPES = ("auto", "float32", "bfloat16")


def import_encoder(target: str) -> Builder:
    """The class at a dotted name that the user, never a model folder, has given. It may lie beside them."""
    sys.path.append(str(Path.cwd()))
    try:
        found = locate(target)
    except ErrorDuringImport as error:
        raise UserError(f"the encoder '{target}' cannot be imported: {error}") from None
    if not callable(found):
        raise UserError(f"the encoder '{target}' is not found. Check the class's name, and PYTHONPATH.")
    return found


def load(
    model: str | Path,
    device: str | torch.device | None = None,
    encoder: Builder | str | None = None,
    dtype: str | torch.dtype | None = None,
) -> Recognizer:
    """Load a model folder, a run folder, or a Hugging Face folder or name, onto a GPU if there is one.

    A model with the user's own encoder needs that class, or its dotted name, as `encoder`.
    wav2vec2 and Whisper can run in bfloat16; `dtype="auto"` takes it where it is fast.
    """
    where, precision = choose_device(device), str(dtype or "float32").removeprefix("torch.")
    if precision not in DTYPES:
        raise unknown("dtype", precision, DTYPES)
    recognizer = read_model(model, encoder)
    network = recognizer.model.to(where)
    if precision == "bfloat16" and not network.pretrained:
        raise UserError(f"{model}: dtype=bfloat16 is for wav2vec2 and Whisper; this model runs in float32")
    if precision == "bfloat16" or (precision == "auto" and network.pretrained and has_fast_bfloat16(where)):
        # Filterbanks and the CTC head stay as they are: they cost little, and coarse logits would tie.
        for part in (network.encoder, network.whisper or network.frontend):
            part.to(torch.bfloat16)
    pack_linears(network)
    return recognizer


def text_tools(model: str | Path) -> tuple[Normalizer, Tokenizer]:
    if pretrained := find_pretrained(model):
        recognizer = convert(str(model), pretrained)
        return recognizer.normalizer, recognizer.tokenizer
    return store.load_text_tools(model)


def read_model(model: str | Path, encoder: Builder | str | None = None, headless: bool = False) -> Recognizer:
    """The model as it is stored, in float32 on the CPU. `headless` admits a bare pretrained encoder."""
    if isinstance(encoder, torch.nn.Module):
        raise UserError("`encoder` is the encoder's class, not an instance of it")
    model = user_path(model) if str(model).startswith("~") else model
    if pretrained := find_pretrained(model):
        return convert(str(model), pretrained, headless)
    folder = store.find_folder(model)
    config = store.read_config(folder)
    normalizer, tokenizer = store.load_text_tools(folder)
    with store.reading(folder):
        kind = config["model"]["encoder"]["type"]
        if kind not in ENCODERS and encoder is None:
            raise UserError(
                f"{folder}: the encoder '{kind}' is not part of asrkit, and a model folder cannot import "
                f"code. If you trust it, add encoder={kind} to the command, "
                "or pass its class to load() as `encoder`."
            )
        builder = import_encoder(encoder) if isinstance(encoder, str) else encoder
        network = Model(config["model"], len(tokenizer), builder)
        network.load_state_dict(safetensors.torch.load_file(folder / store.WEIGHTS))
        search = store.stored_search(folder, config)
        return Recognizer(
            network.eval(), normalizer, tokenizer, config["phones"], config["languages"], search
        )
