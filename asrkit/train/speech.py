"""A whole run: from settings to a model folder and a table of results."""

import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager

import lightning
import numpy as np

from asrkit.data.cache import AudioCache
from asrkit.data.corpus import Corpus
from asrkit.data.examples import SpeechExamples
from asrkit.data.health import overlap
from asrkit.data.plan import BatchPlan
from asrkit.errors import UserError
from asrkit.files import write_text
from asrkit.infer.loading import load, read_model
from asrkit.infer.recognizer import Recognizer
from asrkit.models.model import Model
from asrkit.text.tokenizers import Tokenizer, load_tokenizer
from asrkit.train import adapters, build, finetune
from asrkit.train.choices import Chooser
from asrkit.train.comparison import check_search, compare_searches
from asrkit.train.corpora import Corpora, describe, read_corpora
from asrkit.train.fit import fit, make_trainer
from asrkit.train.run_folder import RunFolder
from asrkit.train.settings import PRETRAINED_KEYS, Settings
from asrkit.train.survey import Survey
from asrkit.train.transfer import inherit_settings, transfer
from asrkit.train.validation import Validation

log = logging.getLogger(__name__)

_MOST_LEFT_OUT = 0.1
_DENSE_SHARE = 0.02  # If more transcripts than this do not fit their frames, an automatic stride is halved.
_CHARACTERS_PER_SECOND = 25  # A transcript denser than this counts as longer audio in a batch.
_HEADROOM = 1.25  # A model copes with a little more than its longest training utterance.
_CHECKPOINTING_SAVES = 4  # Gradient checkpointing divides the memory of a pass by at least this.
_NAMED = 10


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
        recognizer = load(run.model, trainer.strategy.root_device, build.own_encoder(settings))
        return compare_searches(recognizer, corpora, settings, run)


@contextmanager
def _one_voice(leads: bool) -> Iterator[None]:
    """Every rank does the same preparation, and only the first tells of it."""
    logging.disable(logging.NOTSET if leads else logging.WARNING)
    yield
    logging.disable(logging.NOTSET if leads else logging.INFO)


def _too_dense(survey: Survey, tokenizer: Tokenizer, model: Model) -> dict[int, str]:
    if model.whisper:
        return survey.too_wordy(tokenizer, model.whisper.most_labels)
    return survey.too_dense(tokenizer, model.output_lengths, model.sample_rate) if model.has_blank else {}


class Training:
    """Everything is chosen, built and checked here, before a file is written."""

    def __init__(
        self, settings: Settings, corpora: Corpora, run: RunFolder, trainer: lightning.Trainer
    ) -> None:
        self.settings, self.folder, self.trainer = settings, run, trainer
        data, corpus = settings["data"], Corpus.concat(list(corpora.train.values()))
        for name, each in {**corpora.train, **corpora.dev, **corpora.test}.items():
            log.info(f"{name}: {describe(each)}")
            for sentence in [] if name in corpora.train else overlap(corpus, each):
                log.warning(f"{name} and the training set: {sentence}")

        hours = corpus.durations.sum() / 3600
        chooser = Chooser(settings, float(hours), trainer.strategy.root_device, trainer.world_size)
        source, pretrained = None, settings["model"]["encoder"].get("type") in PRETRAINED_KEYS
        # A checkpoint has every weight, but a pretrained network's shape is known only to its source.
        if settings["init"] and (pretrained or not run.record):
            source = read_model(settings["init"], build.own_encoder(settings), headless=True)
        finetune.check_source(source, settings)
        if source:
            (finetune.choose if pretrained else inherit_settings)(source, chooser)
        survey = Survey(corpus, build.make_normalizer(corpus, chooser))
        tokenizer = (
            load_tokenizer(run.path / "tokenizer")
            if run.record
            else build.make_tokenizer(survey, chooser, source)
        )
        if source and pretrained:
            model = finetune.make_model(source, settings, tokenizer)
            dense = _too_dense(survey, tokenizer, model)
        else:
            model, dense = self._fitting_model(survey, tokenizer, chooser)
        usable = self._usable(survey, model, dense)
        languages = {} if model.whisper else build.language_columns(survey, tokenizer)
        self.recognizer = Recognizer(model, survey.normalizer, tokenizer, data["phones"], languages)
        check_search(self.recognizer, settings)

        audio = AudioCache(model.sample_rate, data["cache_gb"])
        corpus = corpus.select(usable)
        longest = max(_HEADROOM * corpus.durations.max(), source.model.longest_seconds if source else 0)
        model.config = {"longest_seconds": round(float(longest), 2), **model.config}
        prompts = finetune.teach_languages(source, model, corpus, settings) if source else {}
        if source:
            transfer(source, self.recognizer)
        if pretrained:
            adapters.adapt(model, settings["model"])
        if not run.record:
            same_features = bool(source and source.model.config["frontend"] == model.config["frontend"])
            build.fit_features(model, corpus, audio, keep_statistics=same_features or pretrained)

        chooser.batch()
        sizes = np.maximum(corpus.durations, survey.label_bounds[usable] / _CHARACTERS_PER_SECOND)
        if model.whisper:
            sizes[:] = model.longest_seconds  # Each utterance is padded to a window.
        parts = np.split(usable, np.cumsum([len(each) for each in corpora.train.values()])[:-1])
        sets = [
            (int(part.sum()), weight)
            for part, weight in zip(parts, data["weights"] or [1] * len(parts), strict=True)
        ]
        self.plan = BatchPlan(sizes.astype(np.float32), data["batch_seconds"], settings["seed"], sets)
        if pretrained:
            finetune.choose_epochs(chooser, self.plan.steps_per_epoch)
        chooser.schedule(self.plan.steps_per_epoch)

        augmenter = build.make_augmenter(settings["augment"], model)
        saving = _CHECKPOINTING_SAVES if settings["model"].get("gradient_checkpointing") else 1
        chooser.machine(model.training_bytes_per_second() * augmenter.views / saving)
        frames_for = model.output_lengths if model.has_blank else None
        window = model.longest_seconds * model.sample_rate if model.whisper else np.inf
        self.examples = SpeechExamples(
            corpus,
            audio,
            survey.normalizer,
            tokenizer,
            augmenter,
            frames_for,
            settings["seed"],
            prompts,
            window,
        )
        bfloat16 = pretrained and trainer.precision == "bf16-mixed"  # Near enough to rank checkpoints.
        self.validation = Validation(
            self.recognizer, corpora.dev, audio, trainer.global_rank, trainer.world_size, bfloat16
        )
        parameters = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
        log.info(chooser.summary())
        log.info(
            f"training {parameters / 1e6:.1f} M parameters and {len(tokenizer)} tokens in {run.path}: "
            f"{self.plan.steps_per_epoch} steps an epoch on {trainer.world_size} x {chooser.device.type}, "
            f"{trainer.precision}"
        )

    def _fitting_model(
        self, survey: Survey, tokenizer: Tokenizer, chooser: Chooser
    ) -> tuple[Model, dict[int, str]]:
        """The model, and the utterances with too many labels for it."""
        encoder, total = self.settings["model"]["encoder"], len(survey.corpus)
        may_halve = encoder.get("stride") == "auto"
        chooser.model()
        while True:
            model = build.make_model(self.settings, tokenizer)
            dense = _too_dense(survey, tokenizer, model)
            if not may_halve or len(dense) <= max(_DENSE_SHARE * total, 2):
                return model, dense
            encoder["stride"] = chooser.chosen["model.encoder.stride"] = 2
            may_halve = False

    def _usable(self, survey: Survey, model: Model, dense: dict[int, str]) -> np.ndarray:
        """A mask of the utterances that the model can learn from. The others are named."""
        total, most = len(survey.corpus), self.settings["data"]["max_seconds"]
        limits = [(most, f"data.max_seconds={most}")]
        if model.whisper:
            limits.append(
                (model.longest_seconds, f"the {model.longest_seconds:g} s that Whisper hears at once")
            )
        causes = dense | survey.badly_timed(*min(limits))
        self.left_out = [
            f"{survey.corpus[row].origin}: {survey.corpus[row].id}: {causes[row]}" for row in sorted(causes)
        ]
        if len(causes) == total or len(causes) > max(_MOST_LEFT_OUT * total, 2):
            advice = (
                "Check their durations, or use fewer labels (tokenizer.kind=bpe) "
                "or more frames (model.encoder.stride=2)."
                if len(dense) > len(causes) / 2 and not model.pretrained
                else "Cut long recordings into sentences; `asrkit prepare` lists every unreadable file."
            )
            raise UserError(
                f"{len(causes)} of {total} training utterances cannot be used. "
                f"The first: {self.left_out[0]}. {advice}"
            )
        for line in self.left_out[:_NAMED]:
            log.warning(f"left out: {line}")
        if len(causes) > _NAMED:
            log.warning(f"left out {len(causes)} in all; {self.folder.path / 'left_out.txt'} names them")
        usable = np.ones(total, bool)
        usable[list(causes)] = False
        return usable

    def run(self) -> None:
        folder = self.folder
        if folder.leads and not folder.record:
            self.recognizer.tokenizer.save(folder.path / "tokenizer")
            write_text(folder.path / "left_out.txt", "".join(f"{line}\n" for line in self.left_out))
        model, options = self.recognizer.model, self.settings["trainer"]
        if share := self.settings["model"].get("unfreeze"):
            steps = options["max_steps"] or options["max_epochs"] * self.plan.steps_per_epoch
            adapters.unfreeze_gradually(model, share * steps)
        fit(self.trainer, model, self.plan, self.examples, self.validation, self.settings)
        if folder.leads:
            adapters.merge(model)
            self.recognizer.save(folder.model)
            log.info(f"wrote {folder.model}")
