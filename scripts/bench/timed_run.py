"""The training stage of `asrkit train`, with a clock on each stretch between validations."""

import os
import time
from tempfile import TemporaryDirectory

import lightning
import torch

from asrkit.cli.hydra_settings import compose_settings
from asrkit.train.corpora import read_corpora
from asrkit.train.fit import make_trainer
from asrkit.train.run_folder import RunFolder
from asrkit.train.training import Training


class TimedRun(lightning.Callback):
    """On one device, in a folder and with a cache that start empty."""

    def __init__(self, overrides, device, clock=time.perf_counter):
        self.clock, self.scratch = clock, TemporaryDirectory()
        os.environ["ASRKIT_CACHE"] = f"{self.scratch.name}/cache"
        where = [f"run_dir={self.scratch.name}/run", f"trainer.accelerator={device}", "trainer.devices=1"]
        settings = compose_settings([*where, "search=greedy", "search.lm=null", *overrides])
        trainer, folder = make_trainer(settings["trainer"]), RunFolder(settings, leads=True)
        trainer.callbacks.append(self)
        corpora = read_corpora(settings["data"], folder.path / "manifests", resuming=False)
        self.training = Training(settings, corpora, folder, trainer)
        # For each validation: its step, the seconds of steps before it, the clock after it, and the error.
        self.stretches = []
        self._since = None

    def run(self):
        validate = self.training.validation

        def timed(progress):
            if self._since is None:  # The average of the best checkpoints.
                return validate(progress)
            if self.training.trainer.strategy.root_device.type == "cuda":
                torch.cuda.synchronize()
            taken, self._since = self.clock() - self._since, None
            metrics = validate(progress)
            self.stretches.append((self.schedule.step, taken, self.clock(), metrics["error"]))
            return metrics

        self.training.validation = timed
        self.training.run()

    def on_train_start(self, trainer, trainee):
        self.schedule, self.passes = trainee.schedule, trainee.passes
        self.started = self._since = self.clock()

    def on_train_batch_start(self, *_):
        self._since = self._since or self.clock()
