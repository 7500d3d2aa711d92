"""A whole run: from settings to a model folder and a table of results."""

import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager

from asrkit.infer.loading import load
from asrkit.train.build import own_encoder
from asrkit.train.comparison import compare_searches
from asrkit.train.corpora import read_corpora
from asrkit.train.fit import make_trainer
from asrkit.train.run_folder import RunFolder
from asrkit.train.settings import Settings
from asrkit.train.training import Training

log = logging.getLogger(__name__)


def train(settings: Settings) -> str | None:
    """Run whichever stages are not yet done. Rank 0 returns the table."""
    settings = copy.deepcopy(settings)
    trainer = make_trainer(settings["trainer"])
    run = RunFolder(settings, trainer.is_global_zero)
    run.restore(settings)
    with _one_voice(run.leads):
        corpora = read_corpora(settings["data"], run.path / "manifests", resuming=bool(run.record))
        run.check_data(corpora.fingerprint)
        training = None if run.trained else Training(settings, corpora, run, trainer)
    with run.claimed(settings, corpora.fingerprint):
        for path, corpus in corpora.to_keep.items() if run.leads else ():
            if not (run.record and path.exists()):
                corpus.write(path)
        if training:
            training.run()
        elif run.leads:
            log.info(f"{run.model} is already trained")
        if not run.leads:
            return None
        recognizer = load(run.model, trainer.strategy.root_device, own_encoder(settings))
        return compare_searches(recognizer, corpora, settings, run)


@contextmanager
def _one_voice(leads: bool) -> Iterator[None]:
    """Every rank does the same preparation, and only the first tells of it."""
    logging.disable(logging.NOTSET if leads else logging.WARNING)
    yield
    logging.disable(logging.NOTSET if leads else logging.INFO)
