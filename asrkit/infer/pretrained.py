"""A Hugging Face model as a recogniser: the same weights under our names, and the blank in column 0."""

import gc
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from asrkit.errors import UserError
from asrkit.infer.folder import reading
from asrkit.infer.hub import read_json
from asrkit.infer.recognizer import Recognizer
from asrkit.models.model import Model
from asrkit.models.pretrained import architecture, family_class, library
from asrkit.text.bytepairs import BytePairs
from asrkit.text.normalize import Normalizer
from asrkit.text.tokenizers import BLANK, Tokenizer
from asrkit.text.vocabulary import WORD_START, Vocabulary

# Such models are trained on sentences, and their attention's cost grows with the square of the length.
CTC_LONGEST_SECONDS = 36  # Every LibriSpeech utterance is heard whole.
ENGLISH_ONLY_SIZE = 51864  # Of Whisper's vocabulary.


def their_name(ours: str, family: str) -> str:
    """What transformers calls one of a pretrained Model's weights."""
    if ours.startswith("heads.ctc.output."):
        return ours.replace("heads.ctc.output", "lm_head")
    base = "model" if family == "whisper" else family
    return f"{base}.{ours.removeprefix('heads.').partition('.')[2]}"


def swapped(rows: Any, column: int) -> Any:
    """A copy of a list or a tensor, with `column` and column 0 in each other's place."""
    order = list(range(len(rows)))
    order[0], order[column] = column, 0
    return rows[order] if isinstance(rows, Tensor) else [rows[i] for i in order]


@contextmanager
def quietly() -> Iterator[None]:
    """transformers reports on every load and save; what matters in that is checked here."""
    logging = library("transformers").logging
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(logging.CRITICAL)
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


def _read_weights(folder: Path, config: dict[str, Any], kind: str) -> dict[str, Tensor]:
    network, report = family_class(config, kind).from_pretrained(
        folder,
        config=family_class(config, "Config")(**config),
        dtype=torch.float32,
        weights_only=True,
        local_files_only=True,
        output_loading_info=True,
    )
    return {name: value for name, value in network.state_dict().items() if name not in report["missing_keys"]}


def _fill(name: str, model: Model, weights: dict[str, Tensor], blank: int) -> None:
    family = model.config["encoder"]["config"]["model_type"]
    by_token = model.token_rows()
    found = {}
    for ours in model.state_dict():
        if (theirs := their_name(ours, family)) not in weights:
            raise UserError(f"{name}: the model is damaged: its weights lack {theirs}")
        found[ours] = swapped(weights[theirs], blank) if ours in by_token else weights[theirs]
    model.load_state_dict(found)


def _features(folder: Path) -> dict[str, Any]:
    nested = read_json(folder, "processor_config.json").get("feature_extractor")
    return nested or read_json(folder, "preprocessor_config.json")


def _ctc_tokenizer(folder: Path, size: int) -> tuple[Tokenizer, int]:
    """Also the column that the blank had."""
    theirs = library("transformers").Wav2Vec2CTCTokenizer.from_pretrained(folder, local_files_only=True)
    phones = "Phoneme" in str(read_json(folder, "tokenizer_config.json").get("tokenizer_class"))

    def ours(token: str) -> str:
        if token == theirs.word_delimiter_token:
            return WORD_START
        if token in (theirs.unk_token, theirs.bos_token, theirs.eos_token, theirs.pad_token):
            return f"<|{token}|>" if Vocabulary([BLANK, token]).spellings[1] else token  # Never printed.
        return WORD_START + token if phones else token.lower() if theirs.do_lower_case else token

    blank = theirs.pad_token_id
    tokens = swapped([ours(token) for token in theirs.convert_ids_to_tokens(list(range(size)))], blank)
    return Tokenizer("word" if phones else "char", [BLANK, *tokens[1:]]), blank


def _ctc(name: str, folder: Path, config: dict[str, Any], headless: bool) -> Recognizer:
    weights, features = _read_weights(folder, config, "ForCTC"), _features(folder)
    if "lm_head.weight" in weights and (folder / "vocab.json").is_file():
        tokenizer, blank = _ctc_tokenizer(folder, len(weights["lm_head.weight"]))
        heads = {"ctc": {"weight": 1.0}}
    elif headless:
        tokenizer, blank, heads = Tokenizer("char", [BLANK]), 0, {}
    else:
        raise UserError(
            f"{name}: this model has no CTC head with a vocab.json, so it cannot spell. "
            f"Fine-tune it: asrkit train model=wav2vec2_ctc init={name} data.train=PATH"
        )
    frontend = {
        "type": "wav2vec2",
        "config": config,
        "sample_rate": features.get("sampling_rate", 16000),
        "normalize": features.get("do_normalize", True),
    }
    parts = {"frontend": frontend, "encoder": {"type": "wav2vec2", "config": config}, "heads": heads}
    model = Model({**parts, "longest_seconds": CTC_LONGEST_SECONDS}, len(tokenizer))
    _fill(name, model, weights, blank)
    phones = tokenizer.kind == "word"
    capitals = "".join(tokenizer.vocabulary.spellings).isupper()
    normalizer = Normalizer("keep", "keep") if phones else Normalizer("upper" if capitals else "lower")
    return Recognizer(model.eval(), normalizer, tokenizer, phones)


def _whisper_head(columns: dict[str, int], generation: dict[str, Any], end: int) -> dict[str, Any]:
    """The head's options. Generation configs differ with their age, so special tokens are found by name."""
    multilingual = generation.get("is_multilingual", generation["vocab_size"] > ENGLISH_ONLY_SIZE)
    named = {token[2:-2]: column for token, column in columns.items() if re.fullmatch(r"<\|\w+\|>", token)}
    languages = {name: column for name, column in named.items() if multilingual and len(name) <= 3}
    tasks = {task: named[task] for task in ("transcribe", "translate") if multilingual}
    forced = [column for _, column in generation.get("forced_decoder_ids") or []]
    moved = {0: end, end: 0}
    special = {
        "start": named["startoftranscript"],
        "no_timestamps": named["notimestamps"],
        "languages": languages,
        "tasks": tasks,
        "never": [moved.get(i, i) for i in generation.get("suppress_tokens") or []],
        "never_first": [moved.get(i, i) for i in generation.get("begin_suppress_tokens") or []],
        "alignment_heads": generation.get("alignment_heads") or [],
    }
    return {
        "special": special,
        "language": generation.get("language") or next((n for n in languages if named[n] in forced), None),
        "task": generation.get("task") or next((n for n in tasks if named[n] in forced), "transcribe"),
    }


def _whisper(name: str, folder: Path, config: dict[str, Any]) -> Recognizer:
    weights = _read_weights(folder, config, "ForConditionalGeneration")
    embedding = weights.get("model.decoder.embed_tokens.weight")
    if embedding is None or not embedding.equal(weights.get("proj_out.weight", embedding)):
        raise UserError(f"{name}: only a Whisper whose output layer is its token embedding can be used")
    theirs = library("transformers").WhisperTokenizer.from_pretrained(folder, local_files_only=True)
    if len(theirs) < 256:
        raise UserError(f"{name}: it has no tokenizer. Save the model's processor into the same folder.")
    end = theirs.eos_token_id
    # Older tokenizers have no names for the timestamps, which are never written here.
    names = theirs.convert_ids_to_tokens(list(range(len(embedding))))
    tokens = [token or f"<|column {column}|>" for column, token in enumerate(names)]
    tokenizer = BytePairs(swapped(tokens, end), theirs.backend_tokenizer.to_str().encode())
    generation = read_json(folder, "generation_config.json") or read_json(folder, "config.json")
    columns = {token: column for column, token in enumerate(tokenizer.vocabulary.tokens)}
    head = _whisper_head(columns, {**generation, "vocab_size": len(tokens)}, end)
    part = {"type": "whisper", "config": config}
    parts = {
        "frontend": part,
        "encoder": part,
        "heads": {"whisper": {"weight": 1.0, "config": config, **head}},
    }
    model = Model({**parts, "longest_seconds": config.get("max_source_positions", 1500) / 50}, len(tokenizer))
    _fill(name, model, weights, end)
    return Recognizer(model.eval(), Normalizer(), tokenizer)


def convert(name: str, folder: Path, headless: bool = False) -> Recognizer:
    """In float32 on the CPU. `headless` admits an encoder that has never been taught to spell."""
    with quietly(), reading(Path(name)):
        config = architecture(read_json(folder, "config.json"))
        whisper = config["model_type"] == "whisper"
        recognizer = _whisper(name, folder, config) if whisper else _ctc(name, folder, config, headless)
    gc.collect()  # transformers' own copy of the network is held by a cycle.
    return recognizer
