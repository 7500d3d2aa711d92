import csv
import json
import shutil
import sys

import pytest
import torch
import yaml
from safetensors.torch import load_file
from tiny import QUICK, finish, read_rows, start, write_corpus, write_rows

import asrkit


@pytest.fixture
def train(cli, beeps, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *more: cli("train", *QUICK, f"data.train={beeps[0]}", "run_dir=run", *more)


def changed_corpus(source, folder, change):
    rows = [{**row, "audio": str(source.parent / row["audio"])} for row in read_rows(source)]
    change(rows)
    return write_rows(folder / "changed.jsonl", rows)


def test_a_run_learns_and_leaves_its_records(trained):
    for search in ("greedy", "beam", "beam+lm", "rescore", "joint", "joint+lm"):
        assert json.loads((trained / "results/test" / search / "scores.json").read_text())["wer"] <= 0.1
        assert f"| {search} " in (trained / "results/table.md").read_text()
    assert yaml.safe_load((trained / "config.yaml").read_text())["model"]["encoder"]["stride"] == 4
    assert list(trained.glob("logs/*/events.out.tfevents.*"))
    rows = list(csv.DictReader(next(trained.glob("logs/*/metrics.csv")).open()))
    assert [float(row["epoch"]) for row in rows if row["dev/wer"]] == list(range(1, 21))
    assert max(float(row["train/learning_rate"] or 0) for row in rows) == pytest.approx(0.01)
    held = {row["speaker"] for row in read_rows(trained / "manifests/dev.jsonl")}
    assert len(held) == 1


@pytest.mark.parametrize(
    ("model", "searches"),
    [
        (["model=bilstm_ctc"], {"greedy", "beam"}),
        (["model=transformer", "model.ctc_weight=0"], {"attention"}),
    ],
)
def test_other_models_learn(train, tmp_path, model, searches):
    assert train(*model, "trainer.max_epochs=4", "search=all")[0] == 0
    assert {folder.name for folder in (tmp_path / "run/results/dev").iterdir()} == searches
    rows = list(csv.DictReader(next(tmp_path.glob("run/logs/*/metrics.csv")).open()))
    losses = [float(value) for row in rows for name, value in row.items() if name.endswith("_loss") and value]
    assert losses[-1] < 0.8 * losses[0]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optim.lrr=1", "Did you mean 'optim.lr'"),
        ("+optim.lrr=1", "Did you mean 'optim.lr'"),
        ("optim.lr=fast", "optim.lr must be a number above 0"),
        ("optim=adamw", "group of settings"),
        ("model.ctc_weight=1.5", "from 0 to 1"),
        ("model=confomer", "Did you mean 'conformer'"),
        ("+model.encoder.depth=3", "unexpected keyword argument 'depth'"),
        ("model.encoder.heads=5", "multiple of twice heads"),
        ("search.beem=3", "Did you mean 'beam'"),
        ("search=beem", "search.name must be"),
        ("trainer.precision=7", "trainer settings"),
        ("data.train=absent.jsonl", "absent.jsonl: no such file"),
        ("data.weights=[1,2]", "2 values for 1 training sets"),
        ("augment.noise=absent", "absent: no such folder"),
        ("init=absent", "absent: not a model"),
        ("seed=1,2", "seed must be a whole number"),
        ("data.csv", "not of the form key=value"),
    ],
)
def test_a_mistake_is_one_message_and_leaves_nothing(train, tmp_path, override, message):
    code, out, err = train(override)
    assert (code, out) == (2, "")
    assert err.count("asrkit: error:") == 1 and message in err.splitlines()[-1]
    assert not (tmp_path / "run").exists()


def test_a_search_that_cannot_run_is_refused_before_training(train, tmp_path):
    assert "Searches that fit it: greedy, beam" in train("model.ctc_weight=1", "search=joint")[2]
    assert "absent.arpa" in train("search=beam", "search.lm=absent.arpa")[2]
    assert not (tmp_path / "run").exists()


def test_a_run_never_overwrites_another(train, beeps, tmp_path):
    manifest = changed_corpus(beeps[0], tmp_path, lambda rows: None)
    _, table, _ = train(f"data.train={manifest}")
    files = {file: file.stat().st_mtime_ns for file in tmp_path.glob("run/*/**/*.*")}
    assert train(f"data.train={manifest}")[:2] == (0, table)
    assert "seed was 0, now 1" in train(f"data.train={manifest}", "seed=1")[2]
    changed_corpus(beeps[0], tmp_path, list.pop)
    assert "the data has changed" in train(f"data.train={manifest}")[2]
    assert files == {file: file.stat().st_mtime_ns for file in tmp_path.glob("run/*/**/*.*")}
    (tmp_path / "other/model").mkdir(parents=True)
    assert "would be overwritten" in train("run_dir=other")[2]


def test_automatic_folders_and_sweeps_give_each_run_its_own(train, tmp_path):
    assert train("-m", "seed=1,2", "run_dir=auto")[0] == train("-m", "model.ctc_weight=0.5,1")[0] == 0
    assert len(list(tmp_path.glob("exp/list-*/model/config.json"))) == 2
    assert sorted(folder.name for folder in tmp_path.glob("run/*")) == [
        "0,model.ctc_weight=0.5",
        "1,model.ctc_weight=1",
    ]


@pytest.mark.parametrize("name", ["my data, v=2 (语音) [old]", "1e3", "it's ${here}", "back\\slash"])
def test_any_path_works_in_an_override(cli, name):
    _, out, _ = cli(
        "train", f"data.train={name}/a.csv", "--show", f"run_dir={name}", "data.dev=[语 音.csv, 'a,b']"
    )
    settings = yaml.safe_load(out)
    assert (settings["data"]["train"], settings["run_dir"]) == (f"{name}/a.csv", name)
    assert settings["data"]["dev"] == ["语 音.csv", "a,b"]


def test_transcripts_too_long_for_their_audio_are_named_or_stop_the_run(train, beeps, tmp_path):
    def lengthen(count):
        return changed_corpus(
            beeps[0], tmp_path, lambda rows: [row.update(text="do " * 40) for row in rows[:count]]
        )

    code, _, err = train(f"data.train={lengthen(30)}", f"data.dev={beeps[1]}")
    assert code == 2 and "30 of 60" in err and "tokenizer.kind=bpe" in err
    code, _, err = train(f"data.train={lengthen(1)}", f"data.dev={beeps[1]}")
    assert code == 0 and err.index("changed.jsonl:1: u0-0: its transcript needs 79 frames") < err.index(
        "epoch 1"
    )


def test_a_corrupt_file_is_skipped_in_training_and_counts_as_errors_in_a_test(train, beeps, tmp_path):
    (tmp_path / "broken.wav").write_bytes(b"RIFF nonsense")
    manifest = changed_corpus(beeps[0], tmp_path, lambda rows: rows[3].update(audio="broken.wav"))
    code, _, err = train(f"data.train={manifest}", f"data.dev={beeps[1]}", f"data.test={manifest}")
    assert code == 0 and any("skipped" in line and "broken.wav" in line for line in err.splitlines())
    scores = json.loads((tmp_path / "run/results/test/greedy/scores.json").read_text())
    assert scores["words"]["length"] == sum(len(row["text"].split()) for row in read_rows(manifest))
    assert list(scores["unreadable"]) == ["u0-3"]
    assert "test and the training set" in err


def test_only_blanks_are_diagnosed(train):
    assert "emits only blanks" in train("trainer.max_epochs=2", "optim.lr=0.003", "model.ctc_weight=1")[2]


def test_several_sets_and_languages(train, cli, tmp_path):
    sets = {
        f"{role}-{language}": write_corpus(
            tmp_path / f"{role}-{language}", 12, seed, names, language=language
        )
        for seed, role in enumerate(["train", "dev"])
        for language, names in [("x", ("do", "re")), ("y", ("mi", "fa"))]
    }
    listed = [f"data.{role}=[{sets[f'{role}-x']},{sets[f'{role}-y']}]" for role in ("train", "dev")]
    code, table, _ = train(*listed, "data.weights=[1,2.5]", "trainer.max_epochs=12")
    assert code == 0 and table.count("WER") == 2
    for language, words in [("x", {"do", "re"}), ("y", {"mi", "fa"})]:
        _, out, _ = cli("transcribe", "run", sets["dev-y"].parent, f"search.language={language}")
        assert set(out.split()) <= words
    assert set(out.split()) == {"mi", "fa"}
    assert list(json.loads(cli("evaluate", "run", sets["dev-y"], "--json")[1])["languages"]) == ["y"]


def test_fine_tuning_matches_rows_by_token_and_says_what_it_took(train, trained, tmp_path):
    manifest = write_corpus(tmp_path / "new", 20, names=("sol", "re"))
    code, _, err = train(
        f"data.train={manifest}",
        f"init={trained}",
        "tokenizer.size=50",
        "optim.lr=1e-9",
        "model.encoder.layers=2",
    )
    assert code == 0 and "starting afresh: encoder.blocks.1" in err and "2 of 3 tokens" in err
    old, new = asrkit.load(trained), asrkit.load("run")
    rows = [each.model.ctc.output.weight[each.tokenizer.encode("re")] for each in (old, new)]
    assert old.tokenizer.encode("re") != new.tokenizer.encode("re")
    torch.testing.assert_close(*rows)
    assert train(f"data.train={manifest}", f"init={trained}", "run_dir=grown")[0] == 0
    assert asrkit.load("grown").tokenizer.vocabulary.tokens == [*old.tokenizer.vocabulary.tokens, "▁sol"]


OWN_ENCODER = """
import torch

class Normed(torch.nn.Module):
    stride, calls = 1, 0

    def __init__(self, input_dim, width, poisoned=()):
        super().__init__()
        self.output_dim, self.poisoned = width, poisoned
        self.norm, self.out = torch.nn.BatchNorm1d(input_dim), torch.nn.Linear(input_dim, width)

    def output_lengths(self, lengths):
        return lengths

    def forward(self, x, lengths):
        self.calls += self.training
        x = x * torch.nan if self.training and self.calls in self.poisoned else x
        return self.out(self.norm(x.mT).mT), lengths
"""


@pytest.fixture
def train_own(cli, beeps, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "conf/model").mkdir(parents=True)
    (tmp_path / "conf/own_encoder.py").write_text(OWN_ENCODER)
    # It has a built-in config's name, and must win.
    config = "defaults: [common, _self_]\nencoder: {_target_: own_encoder.Normed, width: 16}\n"
    (tmp_path / "conf/model/conformer.yaml").write_text(config)
    plain = [override for override in QUICK if not override.startswith("model.")]
    return lambda *more: cli(
        "train", "--config-dir", "conf", *plain, f"data.train={beeps[0]}", "run_dir=run", *more
    )


def test_an_own_encoder_trains_and_loads_only_when_named(train_own, cli, beeps):
    assert train_own()[0] == 0
    code, _, err = cli("evaluate", "run", beeps[1])
    assert code == 2 and "encoder=own_encoder.Normed" in err
    assert cli("evaluate", "run", beeps[1], "encoder=own_encoder.Normed")[0] == 0


def test_a_non_finite_step_spoils_no_buffer_and_several_stop_the_run(train_own):
    code, _, err = train_own("+model.encoder.poisoned=[2]")
    assert code == 0 and "step 2 had a gradient that is not finite" in err
    assert all(value.isfinite().all() for value in load_file("run/model/model.safetensors").values())
    code, _, err = train_own("+model.encoder.poisoned=[2,3,4,5,6]", "run_dir=again")
    assert code == 2 and "5 steps in a row" in err


def test_deep_fusion_keeps_its_frozen_lm_in_the_model(train, cli, trained, beeps, tmp_path):
    assert (
        cli(
            "lm",
            "train",
            beeps[0],
            "-o",
            "lm",
            "--neural",
            "--model",
            trained,
            "--dim",
            "16",
            "--epochs",
            "1",
        )[0]
        == 0
    )
    assert train(f"init={trained}", "model.fusion_lm=lm", "search=joint")[0] == 0
    frozen = load_file("lm/model.safetensors")
    shutil.rmtree("lm")
    head = asrkit.load("run").model.heads["attention"]
    torch.testing.assert_close(dict(head.lm.state_dict()), frozen, atol=0, rtol=0)
    assert head.fusion.out.weight.abs().sum() > 0


def test_a_broken_own_encoder_is_blamed_not_the_model(train_own, tmp_path):
    (tmp_path / "conf/lone.py").write_text(OWN_ENCODER.replace(".mT), lengths", ".mT)"))
    (tmp_path / "conf/typo.py").write_text("import torchh")
    assert "must return two things" in train_own("model.encoder._target_=lone.Normed")[2]
    assert "No module named 'torchh'" in train_own("model.encoder._target_=typo.Normed")[2]


def test_a_tilde_is_home_everywhere_and_a_plus_may_name_a_known_key(
    cli, trained, beeps, tmp_path, monkeypatch
):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run").symlink_to(trained)
    settings = yaml.safe_load(cli("train", "--show", "data.train=[~/a,~/b]", "+trainer.max_epochs=1")[1])
    assert settings["data"]["train"] == [f"{tmp_path}/a", f"{tmp_path}/b"]
    assert settings["trainer"]["max_epochs"] == 1
    assert cli("evaluate", "~/run", beeps[1], "--output=~/out")[0] == 0
    assert (tmp_path / "out/scores.json").exists() and asrkit.load("~/run")


def test_help_and_score_import_nothing_heavy(beeps):
    for command in (["--help"], ["score", beeps[1], beeps[1]], ["train", "--help"]):
        _, imports = finish(start(*command, program=("-X", "importtime", "-m", "asrkit")))
        assert not {"torch", "numba", "hydra"} & {line.split()[-1] for line in imports.splitlines()}
