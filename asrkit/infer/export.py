"""Writing a pretrained or fine-tuned model as a folder that transformers loads."""

import json
from pathlib import Path
from typing import Any

import torch

from asrkit.errors import UserError
from asrkit.infer.pretrained import quietly, swapped, their_name
from asrkit.infer.recognizer import Recognizer
from asrkit.models.pretrained import architecture, family_class, library
from asrkit.text.vocabulary import WORD_START


def _network(recognizer: Recognizer, kind: str, blank: int, **changes: Any) -> Any:
    """With our column 0 back in column `blank`."""
    model = recognizer.model
    config, by_token = {**architecture(model.config["encoder"]["config"]), **changes}, model.token_rows()
    weights = {
        their_name(name, config["model_type"]): swapped(value, blank) if name in by_token else value
        for name, value in model.state_dict().items()
    }
    if model.whisper:
        weights["proj_out.weight"] = weights["model.decoder.embed_tokens.weight"]
    with torch.device("meta"):
        network = family_class(config, kind)(family_class(config, "Config")(**config))
    network.load_state_dict(weights, assign=True)
    network.tie_weights()
    return network


def _ctc(recognizer: Recognizer, folder: Path) -> list[Any]:
    transformers, frontend = library("transformers"), recognizer.model.frontend
    tokens = recognizer.tokenizer.vocabulary.tokens
    delimiter = WORD_START if "|" in tokens else "|"
    columns = {"<pad>": 0}
    for column, token in enumerate(tokens[1:], 1):
        name = delimiter if token == WORD_START else token.replace(WORD_START, " ")
        columns[f"<|{column}|>" if name in columns else name] = column
    (folder / "vocab.json").write_text(json.dumps(columns), encoding="utf-8")
    tokenizer = transformers.Wav2Vec2CTCTokenizer(
        folder / "vocab.json", bos_token=None, eos_token=None, word_delimiter_token=delimiter
    )
    # Their masking needs an embedding that is not kept here.
    changes = {"vocab_size": len(tokens), "pad_token_id": 0, "mask_time_prob": 0.0, "mask_feature_prob": 0.0}
    network = _network(recognizer, "ForCTC", 0, **changes, bos_token_id=None, eos_token_id=None)
    features = transformers.Wav2Vec2FeatureExtractor(
        sampling_rate=frontend.sample_rate,
        do_normalize=frontend.normalize,
        return_attention_mask=network.config.feat_extract_norm == "layer",
    )
    return [network, features, tokenizer]


def _whisper(recognizer: Any) -> list[Any]:
    transformers, head, backend = (
        library("transformers"),
        recognizer.model.whisper,
        recognizer.tokenizer.backend,
    )
    special, end = head.special, backend.token_to_id(recognizer.tokenizer.vocabulary.tokens[0])
    network = _network(recognizer, "ForConditionalGeneration", end)
    moved, added = {0: end, end: 0}, backend.get_added_tokens_decoder()
    # Our search writes text alone, so theirs is told to leave out the other special tokens too.
    never = {moved.get(i, i) for i in special["never"]} | {i for i in added if added[i].special and i != end}
    multilingual = {
        "lang_to_id": {f"<|{code}|>": column for code, column in special["languages"].items()},
        "task_to_id": special["tasks"],
        "language": head.language,
        "task": head.task,
    }
    network.generation_config = transformers.GenerationConfig(
        decoder_start_token_id=special["start"],
        bos_token_id=end,
        eos_token_id=end,
        pad_token_id=end,
        no_timestamps_token_id=special["no_timestamps"],
        prev_sot_token_id=backend.token_to_id("<|startofprev|>"),
        suppress_tokens=sorted(never),
        begin_suppress_tokens=[moved.get(i, i) for i in special["never_first"]] or None,
        max_length=network.config.max_target_positions,
        is_multilingual=bool(special["tasks"]),
        **(multilingual if special["tasks"] else {}),
        **({"alignment_heads": special["alignment_heads"]} if special["alignment_heads"] else {}),
    )
    controls = [token.content for token in added.values() if token.special]
    stored = json.loads(backend.to_str())["model"]
    tokenizer = transformers.WhisperTokenizer(
        vocab=stored["vocab"], merges=[tuple(pair) for pair in stored["merges"]]
    )
    tokenizer.add_tokens([token for _, token in sorted(added.items())])
    tokenizer.add_special_tokens({"extra_special_tokens": controls})
    seconds = int(recognizer.model.longest_seconds)
    return [
        network,
        transformers.WhisperFeatureExtractor(network.config.num_mel_bins, chunk_length=seconds),
        tokenizer,
    ]


def export_hf(recognizer: Recognizer, folder: Path) -> None:
    """`recognizer` is in float32, and `folder` exists."""
    if not recognizer.model.pretrained:
        raise UserError("transformers has no class for this model: --format hf is for wav2vec2 and Whisper")
    with quietly():
        for part in _whisper(recognizer) if recognizer.model.whisper else _ctc(recognizer, folder):
            part.save_pretrained(folder)
