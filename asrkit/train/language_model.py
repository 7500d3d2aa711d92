"""Training the neural LM, with the recogniser's trainer."""

import hashlib
import logging
import math
from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from asrkit.data.examples import padded
from asrkit.data.plan import BatchPlan, Step
from asrkit.errors import UserError
from asrkit.lm.neural import NeuralLm, save_neural_lm
from asrkit.train.fit import fit, make_trainer
from asrkit.train.module import gathered
from asrkit.train.run_folder import RunFolder
from asrkit.train.settings import Settings

log = logging.getLogger(__name__)

_LONGEST = 1000  # Tokens. A longer line is learned in parts.
_DEV_SHARE, _MOST_DEV = 0.05, 2000


@dataclass
class Sentences:
    """Token sequences end to end; sentence i is tokens[starts[i] : starts[i] + lengths[i]]."""

    tokens: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray

    @classmethod
    def of(cls, rows: Iterable[list[int]]) -> "Sentences":
        tokens, lengths = array("i"), array("i")
        for row in rows:
            tokens.extend(row)
            lengths.extend(min(_LONGEST, len(row) - start) for start in range(0, len(row), _LONGEST))
        counts = np.asarray(lengths)
        return cls(np.asarray(tokens), np.cumsum(counts) - counts, counts)

    def select(self, rows: np.ndarray) -> "Sentences":
        return Sentences(self.tokens, self.starts[rows], self.lengths[rows])

    def __call__(self, step: Step, share: slice) -> dict[str, Any]:
        rows = [self.tokens[self.starts[i] :][: self.lengths[i]] for i in step.items[share]]
        targets, lengths = padded(rows or [[]], np.int64)
        return {"targets": targets, "target_lengths": lengths, "empty": not rows, "skipped": []}


def train_neural_lm(rows: Iterable[list[int]], tokens: list[str], output: Path, settings: Settings) -> float:
    """Write the LM into `output`, and return its perplexity on held-out sentences.

    `settings` are those of `asrkit train`, with NeuralLm's arguments as `model`.
    """
    trainer = make_trainer(settings["trainer"])
    run = RunFolder({**settings, "run_dir": str(output / "training")}, trainer.is_global_zero)
    if (output / "config.json").exists() and not run.record:
        raise UserError(f"{output} already holds a model. Choose another folder.")
    everything = Sentences.of(rows)
    if len(everything.lengths) < 2:
        raise UserError("a neural LM needs at least two sentences that the model's tokens can spell")
    fingerprint = hashlib.sha256(everything.tokens.tobytes() + "\n".join(tokens).encode()).hexdigest()[:16]
    run.check_data(fingerprint)
    order = np.random.default_rng(0).permutation(len(everything.lengths))
    held = min(math.ceil(_DEV_SHARE * len(order)), _MOST_DEV)
    dev, train = everything.select(order[:held]), everything.select(order[held:])

    device, total = trainer.strategy.root_device, int(train.lengths.sum())
    budget = int(np.clip(total / 50, 500, 4000 if device.type == "cpu" else 16000))
    plan, dev_plan = (BatchPlan(part.lengths + 1, budget, settings["seed"]) for part in (train, dev))
    settings = {**settings, "run_dir": str(run.path)}
    if settings["trainer"]["max_epochs"] == "auto":
        settings["trainer"] = {**settings["trainer"], "max_epochs": int(np.clip(2e7 / total, 1, 10))}
    torch.manual_seed(settings["seed"])
    lm = NeuralLm(len(tokens), **settings["model"])

    @torch.inference_mode()
    def validate(_: float) -> dict[str, float]:
        loss = 0.0
        for number in range(trainer.global_rank, dev_plan.steps_per_epoch, trainer.world_size):
            batch = dev(dev_plan.step(number), slice(None))
            loss -= float(lm.log_probs(batch["targets"].to(device), batch["target_lengths"].to(device)).sum())
        perplexity = math.exp(sum(gathered(loss)) / int((dev.lengths + 1).sum()))
        return {"dev/perplexity": perplexity, "error": perplexity}

    log.info(
        f"training on {total:,} tokens, for {settings['trainer']['max_epochs']} epochs of {plan.steps_per_epoch} steps"
    )
    with run.claimed(settings, fingerprint):
        error = fit(trainer, lm, plan, train, validate, settings)
        if run.leads:
            save_neural_lm(lm, tokens, output)
    return error
