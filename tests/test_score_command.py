import json
import re
import shutil
import subprocess
import sys

import pytest

from asrkit.text.transcripts import read_transcripts

REFERENCES = {
    "text": 'u1 Hello, "big world\nu2\t null  (laughs)\nu3\n',
    "windows.txt": '\ufeff# dev set\r\nu1 Hello, "big world\r\n\r\n\ufeffu2 null laughs\r\nu3 \r\n',
    "captured.txt": '```\n\x1b[1mu1\x1b[0m Hello, "big \x1b[31mworld\x1b[0m\nu2\u00a0null laughs\nu3\n```\n',
    "plain.tsv": 'u1\tHello, "big world\nu2\tnull laughs\t\nu3\t\n',
    "header.tsv": 'Dev\nSpeaker\tSentence\tUtt ID\nA\t"Hello, ""big world"\tu1\nA\tnull laughs\t"u2"\n'
    "\t\t\nB\t\tu3\n",
    "excel.csv": 'ID;Text;Seconds\r\nu1;"Hello,\n""big world";1,5\r\nu2;null laughs;2\r\nu3;;1\r\n',
    "sclite.trn": ';; dev set\nHello, "big world (u1)\nnull (laughs) (u2) \n(u3)\n',
    "sphinx.txt": "<s> HELLO BIG WORLD </s> (u1 -1234)\nNULL LAUGHS (u2 -99)\n(u3 -5)\n",
    "manifest.json": '{"id": "u1", "text": "Hello, big world", "duration": 1}\n\n'
    '{"id": "u2", "text": "null laughs"}\n{"id": "u3", "text": ""}',
}
HYPOTHESES = "u3 um\nu1 hello pig world\nu2 null\n"


@pytest.fixture
def files(tmp_path):
    def write(reference, hypothesis=HYPOTHESES, name="ref.txt", encoding="utf-8"):
        (tmp_path / name).write_bytes(reference.encode(encoding))
        (tmp_path / "hyp 1.txt").write_bytes(hypothesis.encode(encoding))
        return tmp_path / name, tmp_path / "hyp 1.txt"

    return write


@pytest.fixture
def scores(cli):
    def run(*args):
        code, out, err = cli("score", *args, "--json")
        assert code == 0, err
        return json.loads(out)

    return run


@pytest.mark.parametrize("name", REFERENCES)
def test_every_format_gives_the_same_counts(scores, files, name):
    result = scores(*files(REFERENCES[name], name=name))
    assert result["words"] == {
        "hits": 3,
        "substitutions": 1,
        "deletions": 1,
        "insertions": 1,
        "errors": 3,
        "length": 5,
    }
    assert (result["wer"], result["cer"], result["utterances"]) == (0.6, 10 / 26, 3)


def test_a_file_with_both_texts_gives_each_its_role(scores, files):
    both = '{"audio_filepath": "a b.wav", "text": "yes sir", "pred_text": "no sir"}\n'
    assert scores(*files(both, both))["wer"] == 0.5


def test_a_missing_hypothesis_counts_as_deletions_and_is_named(cli, files):
    code, out, err = cli("score", *files("a one two\nb three\nc four\n", "b three\n"))
    assert code == 0 and "lacks 2 of 3 ids" in err and "a, c" in err
    assert "WER 75.00 %" in out and "3 deletions" in out and "2 have no hypothesis" in out
    assert "Normalisation: lower case, punctuation and tags removed" in out


@pytest.mark.parametrize(
    ("name", "reference", "message"),
    [
        ("r.txt", "u1 a\nu2 b\n", "hyp 1.txt:1: the id 'u3' has no reference"),
        ("r.txt", "u1 a\n\nu1 b\n", "r.txt:3: the id 'u1' is also on line 1"),
        ("r.txt", "\n", "r.txt: has no references"),
        ("r.tsv", "u1\tspeaker\ta b\n", "r.tsv:1: has 3 columns"),
        ("r.tsv", "u1\ta b\nc d\n", "r.tsv:2: no tab"),
        ("r.tsv", "u1\ta\n\tb\n", "r.tsv:2: this line has no id"),
        ("r.tsv", "ID\tSaid\nu1\ta\n", "r.tsv:1: this looks like a header"),
        ("r.csv", "u1,a\n", "needs a header"),
        ("r.csv", "id,text\nu1,a, b\n", "r.csv:2: has 3 columns"),
        ("r.csv", 'id,text\nu1,"a\nu2,b\n', "r.csv:2: the quotes"),
        ("r.txt", "a (u1)\nb (u2)\nc\n", "r.txt:3: a trn line ends with its id"),
        ("r.trn", "{ a / b } (u1)\n", "r.trn:1: alternatives"),
        ("r.jsonl", '{"id": "u1", "text": "a"}\n{"id": "u2", "te', "r.jsonl:2: expected one JSON object"),
        ("r.jsonl", '{"id": "u1", "text": null}', "r.jsonl:1: 'text' must be a string, not null"),
        ("r.jsonl", '{"id": "u1", "said": "a"}', "r.jsonl:1: needs the fields 'id' and 'text'"),
    ],
)
def test_bad_input_gets_one_message_with_its_line(cli, files, name, reference, message):
    code, out, err = cli("score", *files(reference, name=name))
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_another_encoding_is_named_then_read(cli, scores, files):
    paths = files("u1 今天 天气\n", "u1 今天天晴\n", encoding="gbk")
    code, _, err = cli("score", *paths)
    assert code == 2 and "ref.txt:1" in err and "encoding" in err
    assert scores(*paths, "--encoding", "gbk")["cer"] == 0.25


def test_options_choose_what_counts_as_an_error(scores, files):
    paths = files("u1 Ax ax-h h# iy\n", "u1 ax ax h h# iy\n")
    flags = [[], ["--keep-case"], ["--keep-punctuation"], ["--phones"]]
    assert [scores(*paths, *flag)["words"]["errors"] for flag in flags] == [0, 1, 2, 3]
    assert scores(*paths, "--phones")["per"] == 0.75


def test_plain_text_pairs_by_line(cli, scores, files):
    assert scores(*files("a b\n\nc d\n", "a b\nx\nc\n"), "--no-ids")["wer"] == 0.5
    code, _, err = cli("score", *files("a\nb\n", "a\n"), "--no-ids")
    assert code == 2 and "has 2 lines" in err


def test_alignments_are_written_but_never_over_an_input(cli, files, tmp_path):
    ref, hyp = files("u1 a b\n", "u1 a c\n")
    assert cli("score", ref, hyp, "--alignments", tmp_path / "out" / "a.txt")[0] == 0
    assert (tmp_path / "out" / "a.txt").read_text() == "u1\nREF: a b\nHYP: a c\n       S\n\n"
    assert cli("score", ref, hyp, "--alignments", hyp)[0] == 2
    assert hyp.read_text() == "u1 a c\n"


def test_scoring_imports_nothing_heavy(files):
    program = "import sys; from asrkit.cli.main import main; main(); print(*sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", program, "score", *files("u1 a", "u1 b")], capture_output=True, text=True
    )
    loaded = set(done.stdout.split())
    assert "asrkit.cli.score" in loaded
    assert not loaded & {"torch", "numba", "pyarrow", "sentencepiece", "hydra"}


def test_the_published_librispeech_total(scores, shared):
    folder = shared / "formats" / "scoring"
    words = scores(folder / "test-clean.ref.tsv", folder / "test-clean.hyp.tsv")["words"]
    assert (words["errors"], words["length"]) == (1921, 52576)


def test_totals_equal_sclite(scores, shared, tmp_path):
    sclite = ["sctk", "sclite"] if shutil.which("sctk") else ["sclite"]
    if not shutil.which(sclite[0]):
        pytest.skip("needs sclite")
    ref, hyp = tmp_path / "ref.trn", tmp_path / "hyp.trn"
    for path in (ref, hyp):
        texts = read_transcripts(shared / "formats" / "scoring" / f"test-clean.{path.stem}.tsv", "reference")
        path.write_text("".join(f"{texts[key].text} ({key})\n" for key in sorted(texts)))
    command = [*sclite, "-r", ref, "trn", "-h", hyp, "trn", "-i", "rm", "-o", "rsum", "stdout"]
    table = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    utterances, length, *_, errors, wrong = map(int, re.findall(r"\d+", re.search(r"\| Sum .*", table)[0]))
    result = scores(ref, hyp)
    assert (result["utterances"], result["wrong_utterances"]) == (utterances, wrong)
    assert (result["words"]["length"], result["words"]["errors"]) == (length, errors)
