"""What `auto` means, given the corpus and the hardware."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from asrkit.data.media import USUAL_HEIGHT
from asrkit.train.settings import Settings

# Up to so many hours of speech. A CPU stops at the second row, since larger models would take it weeks.
# On little data, an encoder that sees far learns the sentences by heart instead of the sounds.
_COLUMNS = ("dim", "layers", "kernel", "reach", "channels", "decoder", "dropout", "lr")
_SIZES = {
    3: (128, 4, 7, 3, 32, 1, 0.0, 4e-3),
    20: (192, 8, 15, 16, 32, 2, 0.1, 3e-3),
    500: (256, 12, 31, 0, 128, 6, 0.1, 2e-3),
    math.inf: (512, 12, 31, 0, 256, 6, 0.1, 1e-3),
}
_LEAST_STEPS = 1500
_LARGE_ALPHABET = 500  # Chinese and the like, whose characters are already the size of subwords.


@dataclass
class Chooser:
    """Fills in `settings` where they say auto, and remembers what it chose."""

    settings: Settings
    hours: float
    device: torch.device
    ranks: int
    chosen: dict[str, Any] = field(default_factory=dict)

    def fill(self, section: str, defaults: Mapping[str, Any]) -> None:
        place = self.settings
        for name in section.split("."):
            place = place[name]
        for name, value in defaults.items():
            if place.get(name) == "auto":
                place[name] = self.chosen[f"{section}.{name}"] = value

    @property
    def _size(self) -> dict[str, Any]:
        hours = min(self.hours, 20) if self.device.type == "cpu" else self.hours
        return dict(zip(_COLUMNS, _SIZES[min(most for most in _SIZES if hours <= most)], strict=True))

    def tokenizer(self, alphabet: int) -> None:
        asked_for_size = self.settings["tokenizer"]["size"] != "auto"
        subwords = asked_for_size or (self.hours >= 50 and alphabet < _LARGE_ALPHABET)
        kind = "word" if self.settings["data"]["phones"] else "unigram" if subwords else "char"
        self.fill("tokenizer", {"kind": kind})
        if self.settings["tokenizer"]["kind"] in ("bpe", "unigram"):
            self.fill(
                "tokenizer",
                {"size": alphabet + (100 if self.hours < 50 else 500 if self.hours < 300 else 2000)},
            )

    def model(self) -> None:
        model, size = self.settings["model"], self._size
        if model["encoder"].get("type") == "recurrent":
            size["layers"] = min(size["layers"] - 1, 5)
        self.fill("model", {"ctc_weight": 0.3, "transducer_weight": 0.0})
        intermediate = 0.0 if "_target_" in model["encoder"] else 0.3
        self.fill("model.ctc", {"intermediate": intermediate, "self_condition": False, "consistency": 0.0})
        # A stream cannot know its own mean in advance.
        streams = model["encoder"].get("history") or model["encoder"].get("bidirectional") is False
        self.fill("model.frontend", {"sample_rate": 16000, "mels": 80, "center": not streams})
        self.fill("model.frontend", {"height": USUAL_HEIGHT, "repeat": 1})
        self.fill("model.encoder", {"dim": size["dim"], "stride": 4})
        dim = model["encoder"].get("dim")
        dim = dim if isinstance(dim, int) else size["dim"]
        shape = {
            "heads": next((heads for heads in (max(4, dim // 64), 4, 2) if dim % (2 * heads) == 0), 1),
            "ff": 4 * dim,
        }
        self.fill("model.encoder", {**size, **shape})
        if model["ctc_weight"] < 1:
            self.fill("model.decoder", {"layers": size["decoder"], "dropout": 0.1, **shape})
        if model["transducer_weight"]:
            # A small joiner can afford the wider band that letters, which come in bursts, are better with.
            joiner = {"dim": dim, "band": 8} if dim < 256 else {"dim": 512, "band": 5}
            self.fill("model.transducer", {"predictor": "stateless", "context": 4, "dropout": 0.1, **joiner})

    def batch(self) -> None:
        """Small steps learn most from a little data; a GPU needs larger ones to be busy."""
        seconds = 40 * max(self.hours, 1) ** 0.5
        if self.device.type != "cpu":
            seconds = max(seconds, min(200.0 * self.ranks, self.hours * 3600 / 20))
        self.fill("data", {"batch_seconds": round(min(seconds, 2000))})

    def schedule(self, steps_per_epoch: int) -> None:
        lr = (
            self._size["lr"]
            / (1 if self.settings["optim"]["name"] == "muon" else 2)
            / (4 if self.settings["init"] else 1)
        )
        self.fill("optim", {"lr": lr})
        epochs = (
            35 / max(self.hours, 1) ** 0.4 if self.device.type == "cpu" else 70 if self.hours < 500 else 40
        )
        epochs = max(epochs, 5, min(_LEAST_STEPS / steps_per_epoch, 300))
        self.fill("trainer", {"max_epochs": round(epochs / (2 if self.settings["init"] else 1))})

    def machine(self, bytes_per_second: float) -> None:
        """`bytes_per_second` is what a pass holds in memory for each second of audio."""
        if self.device.type == "cuda":
            memory = torch.cuda.get_device_properties(self.device).total_memory * 0.7
            workers = min(8, max(1, (os.cpu_count() or 1) // torch.cuda.device_count() - 1))
        else:
            # The model needs every core, and the loader little time.
            memory, workers = 2e9, 0
        passes = math.ceil(self.settings["data"]["batch_seconds"] / self.ranks * bytes_per_second / memory)
        self.fill("trainer", {"accumulate_grad_batches": passes})
        self.fill("data", {"workers": workers})

    def summary(self) -> str:
        return "chose " + " ".join(f"{key}={value}" for key, value in self.chosen.items())
