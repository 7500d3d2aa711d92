"""`asrkit families`."""

import json

import pytest
import yaml
from tiny import TINY

SETTINGS = [*TINY, "trainer.max_epochs=1", "search.beam=2"]


def rows_of(table):
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
    return {(row[0], row[1]): dict(zip(header, row, strict=True)) for row in rows}


def test_each_family_is_trained_once_and_has_its_rows(cli, beeps, tmp_path):
    only = "bilstm_ctc,attention,edit,transducer,whisper"
    own = ["transducer:+model.encoder.history=8", "transducer:model.frontend.center=false", "edit:seed=3"]
    command = ["families", *SETTINGS, *own, f"data.train={beeps[0]}", f"data.test={beeps[1]}"]
    command += [f"run_dir={tmp_path}", f"whisper:init={tmp_path / 'absent'}", "--only"]
    code, out, err = cli(*command, only)
    assert code == 2 and "the table lacks whisper" in err
    rows = rows_of(out)
    assert {key: row["streams"] for key, row in rows.items()} == {
        ("bilstm_ctc", "greedy"): "if causal",
        ("bilstm_ctc", "beam+lm"): "if causal",
        ("attention", "attention"): "no",
        ("edit", "greedy"): "if causal",
        ("edit", "refine"): "no",
        ("transducer", "transducer"): "yes",
    }
    for (family, search), row in rows.items():
        scores = json.loads((tmp_path / family / "results/test" / search / "scores.json").read_text())
        assert float(row["test WER %"]) == pytest.approx(100 * scores["wer"], abs=0.005)
        assert float(row["training min"]) >= 0 and float(row["x real time"]) > 0
        assert yaml.safe_load((tmp_path / family / "config.yaml").read_text())["seed"] == 3 * (
            family == "edit"
        )

    assert yaml.safe_load((tmp_path / "edit/config.yaml").read_text())["model"]["ctc_weight"] == 0.7

    code, again, err = cli(*command, only.removesuffix(",whisper"))
    assert (code, again, err.count("already trained")) == (0, out, 4)
    assert (tmp_path / "families-bilstm_ctc-attention-edit-transducer.md").read_text() == out


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["model=bilstm"], "as in joint:model=bilstm"),
        (["wisper:seed=1"], "Did you mean 'whisper'"),
        (["--only", "ctc"], "unknown family 'ctc'"),
        (["model.encoder.kernel=5"], "bilstm_ctc: unknown setting"),
    ],
)
def test_mistakes_are_found_before_any_training(cli, beeps, tmp_path, more, message):
    code, _, err = cli("families", f"data.train={beeps[0]}", f"run_dir={tmp_path / 'run'}", *more)
    assert code == 2 and message in err and not (tmp_path / "run").exists()
