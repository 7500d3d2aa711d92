import gzip
import math
import os
import pickle
import random
import re
import sys

import numpy as np
import pytest

from asrkit import CtcDecoder, UserError
from asrkit.files import cache_dir
from asrkit.lm import ngram
from asrkit.lm.ngram import NgramLM, load_lm

ARPA = """\\data\\
ngram 1=5
ngram 2=3
ngram 3=1

\\1-grams:
-2\t<unk>
-99\t<s>\t-0.5
-1\t</s>
-0.7\tab\t-0.25
-0.9\tba\t-1e-1

\\2-grams:
-0.2\t<s> ab\t-0.3
-0.4\tab ba
-0.6\tba </s>

\\3-grams:
-0.05\t<s> ab ba

\\end\\
"""


def log10(lm, sentence):
    return lm.score_units(sentence.split()).sum() / math.log(10)


def reload(path):
    """As another process would."""
    ngram._load.cache_clear()
    return load_lm(path)


@pytest.fixture
def arpa(tmp_path, monkeypatch):
    monkeypatch.setenv("ASRKIT_CACHE", str(tmp_path / "cache"))
    (tmp_path / "lm.arpa").write_text(ARPA)
    return tmp_path / "lm.arpa"


def test_scores_back_off(arpa):
    lm = load_lm(arpa)
    assert log10(lm, "ab ba") == pytest.approx(-0.2 - 0.05 - 0.6)
    assert log10(lm, "ab new") == pytest.approx(-0.2 + (-0.3 - 0.25 - 2) - 1)
    assert (lm.order, "ab" in lm, "new" in lm) == (3, True, False)
    assert log10(pickle.loads(pickle.dumps(lm)), "ba") == log10(lm, "ba")


@pytest.mark.parametrize(
    "name", ["flashlight.arpa", "kenlm-5gram.arpa", "kenlm-5gram-nounk.arpa", "novels-2000.arpa.gz", "an4.lm"]
)
def test_scores_equal_kenlms(shared, tmp_path, name):
    kenlm = pytest.importorskip("kenlm")
    path = shared / ("an4/etc" if name == "an4.lm" else "formats/arpa") / name
    text = (gzip.decompress(path.read_bytes()) if name.endswith(".gz") else path.read_bytes()).decode()
    (tmp_path / "bare.arpa").write_text(
        text[text.index("\\data\\\nngram 1=", text.rfind("\n\\data\\\n") + 1) :]
    )
    lm, oracle, chance = load_lm(path), kenlm.Model(str(tmp_path / "bare.arpa")), random.Random(0)
    grams = [line.split("\t")[1] for line in text.splitlines() if re.match(r"-?[\d.]+\t", line)]
    for _ in range(500):
        pieces = [chance.choice(chance.choice([grams, grams[-400:], ["unheard"]])) for _ in range(4)]
        words = " ".join(pieces).split()
        expected = [score for score, _, _ in oracle.full_scores(" ".join(words))]
        np.testing.assert_allclose(lm.score_units(words) / math.log(10), expected, atol=1e-4)


def test_a_kenlm_binary_decodes_like_its_arpa_file(shared):
    pytest.importorskip("kenlm")
    vocabulary, chance = ["", *" ETAOINSH"], np.random.default_rng(0)
    paths = [shared / "formats/arpa/novels-2000.bin", shared / "formats/arpa/novels-2000.arpa.gz"]
    assert log10(load_lm(paths[0]), "IT WAS A XYZ") == pytest.approx(log10(load_lm(paths[1]), "IT WAS A XYZ"))
    batch = list(3 * chance.standard_normal((4, 30, len(vocabulary))))
    binary, text = (CtcDecoder(vocabulary, lm=path).decode_batch(batch, workers=2) for path in paths)
    assert [h[0].text for h in binary] == [h[0].text for h in text]
    assert [h[0].scores["lm"] for h in binary] == pytest.approx([h[0].scores["lm"] for h in text])


def test_a_kenlm_binary_without_the_package_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "kenlm", None)
    (tmp_path / "lm.bin").write_bytes(b"mmap lm http://kheafield.com/code format version 5\n")
    with pytest.raises(UserError, match="pip install kenlm"):
        load_lm(tmp_path / "lm.bin")


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + ARPA.replace("\n", "\r\n"),
        ARPA.replace("\t", "  ").rstrip(),
        ARPA.replace("\n\n", "\n").replace("ngram 1=", "ngram  1=   "),
        "Notes\nngram 1=9\n" + ARPA.replace("<unk>", "<UNK>").replace("-99", "-inf"),
    ],
)
def test_files_as_other_tools_save_them(arpa, saved):
    expected = log10(load_lm(arpa), "ab ba new ba")
    arpa.write_bytes(saved.encode())
    assert log10(load_lm(arpa), "ab ba new ba") == expected


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("\\data\\", "", "not an ARPA"),
        ("ngram 2=3", "ngram 2=2", ":16: more 2-grams"),
        ("ngram 2=3", "ngram 2=4", ":18: only 3 2-grams"),
        ("ngram 2=3", "ngram 2=-3", ":3: expected 'ngram 2=COUNT'"),
        ("ngram 2=3", "ngram 4=3", ":3: expected the count of 2-grams"),
        ("ngram 2=3", "ngram 2=999999999", "too small"),
        ("ngram 2=3", "ngram 2=99999999999999", "past the limit"),
        ("-0.4\tab ba", "-0.4\tab", ":15: expected a log probability, 2 word"),
        ("-0.4\tab ba", "-0.4\tab ba -1 -1", ":15: expected a log probability"),
        ("-0.4\tab ba", "-0.4\tab cd", ":15: .* not among the 1-grams"),
        ("-0.4\tab ba", "-0.4\t<s> ab", ":15: .* twice"),
        ("-0.9\tba", "-0.9\tab", ":11: .* twice"),
        ("<s> ab ba", "ba ab ba", ":19: .* context"),
        ("-0.4", "0.4", ":15: .* positive"),
        *[
            ("-0.4", bad, ":15: expected a number")
            for bad in ("nan", "-", "-0,4", "-1e", "-1e99999", "-1.2.3")
        ],
        ("-0.4", "-" + "9" * 400, ":15: expected a number"),
        ("ba", "b\udce9", ":11: not UTF-8"),
        ("</s>", "end", "lack the sentence mark </s>"),
        ("\\3-grams:", "\\4-grams:", r":18: expected \\3-grams:"),
        pytest.param("-0.4", "x" * 3_000_000, "over a megabyte", id="long line"),
    ],
)
def test_malformed_files_are_refused_by_line(arpa, old, new, message):
    arpa.write_bytes(ARPA.replace(old, new).encode(errors="surrogateescape"))
    with pytest.raises(UserError, match=f"lm.arpa.*{message}"):
        load_lm(arpa)


def test_every_truncation_is_refused(arpa):
    for path, whole in (
        (arpa, ARPA.rstrip().encode()),
        (arpa.with_suffix(".gz"), gzip.compress(ARPA.encode())),
    ):
        for length in range(len(whole)):
            path.write_bytes(whole[:length])
            with pytest.raises(UserError, match=path.name):
                load_lm(path)


def test_fuzzed_files_load_or_are_refused(arpa):
    chance, loaded = random.Random(0), 0
    scraps = [
        b"",
        b"\n",
        b"\\",
        b"\0",
        b"\xff",
        b" ",
        b"\r",
        b"0",
        b"9",
        b"e9",
        b"-",
        b"ab",
        b"<unk>",
        b"<UNK>",
    ]
    for _ in range(int(os.environ.get("ASRKIT_FUZZ_ROUNDS", 600))):
        data = bytearray(ARPA.encode())
        for _ in range(chance.randint(1, 3)):
            at, other = chance.randrange(len(data)), chance.randrange(len(data))
            data[at : at + chance.choice([0, 1, 2, 9])] = chance.choice([*scraps, data[other : other + 12]])
        arpa.write_bytes(data)
        try:
            lm = load_lm(arpa)
            best = CtcDecoder(["", " ", "a", "b"], lm=lm).decode(np.eye(4)[[2, 3, 1, 3, 2]] * 5)[0]
        except UserError:
            continue
        assert math.isfinite(lm.score_units(["ab", "ba", "new"]).sum()) and math.isfinite(best.score)
        loaded += 1
    assert loaded > 10


def test_the_cache_is_used_and_never_stale(arpa, monkeypatch):
    before = log10(load_lm(arpa), "ab ba")
    with monkeypatch.context() as patch:
        patch.setattr(ngram, "read_arpa", None)
        assert log10(reload(arpa), "ab ba") == before
    times = arpa.stat()
    arpa.write_text(ARPA.replace("-0.05", "-0.15"))
    os.utime(arpa, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert log10(load_lm(arpa), "ab ba") == pytest.approx(before - 0.1)
    assert len(list(cache_dir().rglob("*.ngram"))) == 1


def test_a_damaged_or_unwritable_cache_changes_nothing(arpa, monkeypatch):
    expected = log10(load_lm(arpa), "ab ba new")
    [cache] = cache_dir().rglob("*.ngram")
    whole = cache.read_bytes()
    for at in range(0, len(whole), 7):
        for damaged in whole[:at], whole[:at] + bytes([whole[at] ^ 0x81]) + whole[at + 1 :]:
            cache.unlink()
            cache.write_bytes(damaged)
            assert log10(reload(arpa), "ab ba new") == expected
    monkeypatch.setenv("ASRKIT_CACHE", str(arpa))
    assert log10(reload(arpa), "ab ba new") == expected


def test_no_table_takes_a_search_out_of_bounds(arpa):
    """A cache file can be forged with a fitting checksum, so the queries check every link themselves."""
    lm, chance = load_lm(arpa), np.random.default_rng(0)
    values = [0, 1, 5, 9, len(lm.table) - 1, len(lm.table), -1, 2**31 - 1, -(2**31), 0x7F800000, 0x7F000000]
    for _ in range(300):
        table = lm.table.copy()
        cells = table.view(np.int32)
        cells[chance.integers(len(cells), size=30)] = chance.choice(values, 30)
        forged = NgramLM(arpa, table, lm.words, lm.order)
        with np.errstate(all="ignore"):
            assert len(forged.score_units(["ab", "ba", "new", "ab"])) == 5
            assert CtcDecoder(["", " ", "a", "b"], lm=forged).decode(chance.standard_normal((12, 4)))
