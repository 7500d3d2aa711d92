"""Each recipe's run.py, on a miniature in its corpus's layout."""

import runpy
import sys
import tarfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import miniatures
import pytest
from tiny import QUICK

RECIPES = Path(__file__).parents[1] / "recipes"
SMALL = [override for override in QUICK if not override.startswith("tokenizer")]


@pytest.fixture
def recipe(tmp_path, monkeypatch, capsys):
    def run(name, *more):
        script = str(RECIPES / name / "run.py")
        monkeypatch.setattr(sys, "argv", [script, *SMALL, f"run_dir={tmp_path / 'run'}", *more])
        runpy.run_path(script, run_name="__main__")
        return capsys.readouterr()

    return run


def librispeech(*groups):
    def write(root):
        for subsets in groups:
            miniatures.librispeech(root, subsets=subsets)

    return write


WHOLE = librispeech(
    ("train-clean-100", "dev-clean", "test-clean"),
    ("train-other-500", "dev-other", "test-other"),
    ("train-clean-360", "dev-more", "test-more"),
)


@pytest.mark.parametrize(
    ("name", "write", "more", "column"),
    [
        ("librispeech", WHOLE, [], "test-other WER"),
        ("librispeech", WHOLE, ["recipe=librispeech_960"], "test-clean WER"),
        ("mini_librispeech", librispeech(("train-clean-5", "dev-clean-2", "test-more")), [], "test WER"),
        (
            "mini_librispeech",
            librispeech(("train-clean-5", "test-clean-tune", "test-clean-eval")),
            [],
            "test WER",
        ),
        ("aishell", miniatures.aishell, [], "test CER % | x real"),
        ("commonvoice", miniatures.commonvoice, [], "test WER"),
        ("timit", miniatures.timit, [], "test PER"),
    ],
)
def test_a_recipe_runs_to_its_table(recipe, tmp_path, name, write, more, column):
    write(corpus := tmp_path / "语料, v=1")
    out, _ = recipe(name, f"corpus={corpus}", *more, "search=beam", "search.lm=auto")
    assert column in out and "| beam+lm" in out
    assert (tmp_path / "run/model/config.json").exists()


def test_a_recipe_with_no_download_asks_for_its_corpus(recipe, capsys):
    with pytest.raises(SystemExit, match="2"):
        recipe("timit")
    assert "corpus=PATH" in capsys.readouterr().err


def test_an4_downloads_once_and_a_second_run_skips_every_stage(recipe, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("ASRKIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    miniatures.an4(tmp_path / "an4", size=2)
    with tarfile.open(whole := tmp_path / "an4.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "an4", "an4-main")
    (tmp_path / "cut.tar.gz").write_bytes(whole.read_bytes()[:50_000])
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    try:
        for broken in ("absent", "cut"):
            with pytest.raises(SystemExit, match="2"):
                recipe("an4", "--url", f"{address}/{broken}.tar.gz")
            assert "cannot be fetched" in capsys.readouterr().err
        table, _ = recipe("an4", "--url", f"{address}/an4.tar.gz")
    finally:
        server.shutdown()
        server.server_close()
    again, err = recipe("an4", "--url", f"{address}/an4.tar.gz")
    assert "test WER" in table and again == table
    assert "already trained" in err and "already complete" in err and "downloading" not in err
