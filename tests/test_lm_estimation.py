import math
import random
from collections import Counter, defaultdict
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from asrkit import UserError
from asrkit.files import read_lines
from asrkit.lm import counts
from asrkit.lm.estimate import train_ngram


def read_arpa(path):
    """{n-gram: (log10 probability, log10 backoff)}"""
    rows = [line.rstrip("\n").split("\t") + ["0"] for line in read_lines(path) if "\t" in line]
    table = {tuple(row[1].split(" ")): (float(row[0]), float(row[2])) for row in rows}
    assert len(table) == len(rows)
    return table


def log10_probability(table, gram):
    if gram in table:
        return table[gram][0]
    return table.get(gram[:-1], (0, 0))[1] + log10_probability(table, gram[1:])


def kneser_ney(sentences, prune):
    """The textbook definition, with dictionaries: {n-gram: probability}."""
    order, seen = len(prune), Counter()
    for sentence in sentences:
        words = ("<s>", *sentence.split(), "</s>")
        seen.update(words[i : i + n] for n in range(1, order + 1) for i in range(len(words) - n + 1))
    del seen["<s>",]
    extensions = Counter(gram[1:] for gram in seen)
    adjusted = {g: c if len(g) == order or g[0] == "<s>" else extensions[g] for g, c in seen.items()}
    result = {}
    for n in range(1, order + 1):
        grams = [gram for gram in seen if len(gram) == n]
        t = Counter(adjusted[gram] for gram in grams)
        discounts = [0.5, 1, 1.5]
        if all(t[k] for k in (1, 2, 3, 4)):
            estimated = [k - (k + 1) * t[1] / (t[1] + 2 * t[2]) * t[k + 1] / t[k] for k in (1, 2, 3)]
            discounts = estimated if min(estimated) > 1e-6 else discounts
        total, freed, own = defaultdict(float), defaultdict(float), {("<unk>",): 0} if n == 1 else {}
        for gram in grams:
            if seen[gram] > prune[n - 1] or gram == ("</s>",):
                own[gram] = adjusted[gram] - discounts[min(adjusted[gram], 3) - 1]
            total[gram[:-1]] += adjusted[gram]
            freed[gram[:-1]] += adjusted[gram] - own.get(gram, 0)
        for gram in own:
            lower = result[gram[1:]] if n > 1 else 1 / len(own)
            result[gram] = (own[gram] + freed[gram[:-1]] * lower) / total[gram[:-1]]
    return result


def invented(sentences, words=60):
    rng, vocabulary = random.Random(sentences), [f"w{rank}" for rank in range(words)]
    weights = [1 / (rank + 1) ** 1.5 for rank in range(words)]
    return [" ".join(rng.choices(vocabulary, weights, k=rng.randint(1, 9))) for _ in range(sentences)]


def assert_is_kneser_ney(sentences, prune, path):
    sizes = train_ngram(sentences, path, len(prune), prune)
    table, expected = read_arpa(path), kneser_ney(sentences, prune) | {("<s>",): 1}
    assert {gram: 10 ** entry[0] for gram, entry in table.items()} == pytest.approx(expected, rel=1e-5)
    assert sizes == [sum(len(gram) == n for gram in table) for n in range(1, len(prune) + 1)]
    words = [gram for gram in table if len(gram) == 1 and gram != ("<s>",)]
    contexts = [(), *(gram for gram in table if len(gram) < len(prune))]
    for context in contexts[:: len(contexts) // 200 + 1]:
        assert sum(10 ** log10_probability(table, context + word) for word in words) == pytest.approx(
            1, abs=1e-5
        )


def test_it_reproduces_lmplz(shared, tmp_path):
    train_ngram(islice(read_lines(shared / "text/novels.txt.xz"), 2000), tmp_path / "lm.arpa", 3)
    ours, theirs = read_arpa(tmp_path / "lm.arpa"), read_arpa(shared / "formats/arpa/novels-2000.arpa.gz")
    assert ours.keys() == theirs.keys()
    np.testing.assert_allclose([ours[gram] for gram in theirs], list(theirs.values()), rtol=0, atol=1e-5)


@pytest.mark.parametrize("prune", [[0], [2], [0, 0, 0], [0, 0, 1, 1], [1, 2, 2, 5, 5], [9999, 9999]])
@pytest.mark.parametrize("part_size", [100, 10**6])
def test_it_is_kneser_ney_however_the_text_is_divided(tmp_path, monkeypatch, prune, part_size):
    monkeypatch.setattr(counts, "PART_SIZE", part_size)
    assert_is_kneser_ney(invented(300), prune, tmp_path / "lm.arpa")


@given(
    st.lists(st.text("abé字", min_size=1, max_size=6).map(" ".join), min_size=1, max_size=20),
    st.lists(st.integers(0, 2), min_size=1, max_size=6).map(sorted),
)
def test_any_few_sentences_give_distributions_that_sum_to_one(tmp_path_factory, sentences, prune):
    assert_is_kneser_ney(sentences, prune, tmp_path_factory.mktemp("lm") / "lm.arpa")


def test_keys_too_wide_to_pack_are_grouped_alike():
    major, minor = np.random.default_rng(0).integers(0, 9, (2, 500))
    np.testing.assert_equal(counts._group(major, minor, 2**58), counts._group(major, minor, 9))


@pytest.mark.parametrize("name", ["lm.arpa", "lm.arpa.gz", "lm.arpa.xz"])
@pytest.mark.parametrize("sentences", [["a"], ["h e l l o ▁ t h e r e"], invented(20)])
def test_kenlm_reads_what_twenty_sentences_or_one_give(tmp_path, name, sentences):
    kenlm = pytest.importorskip("kenlm")
    train_ngram(sentences, tmp_path / name, 5)
    table, words = read_arpa(tmp_path / name), ("<s>", *sentences[0].split(), "<unk>", "</s>")
    expected = sum(log10_probability(table, words[max(end - 5, 0) : end]) for end in range(2, len(words) + 1))
    assert math.isfinite(expected)
    if not name.endswith(".xz"):  # KenLM is often built without it.
        assert kenlm.Model(str(tmp_path / name)).score(sentences[0] + " new") == pytest.approx(
            expected, abs=1e-4
        )


def test_spacing_blank_lines_sentence_marks_and_threads_change_no_byte(tmp_path, monkeypatch):
    monkeypatch.setattr(counts, "PART_SIZE", 100)
    clean = [*invented(100), "w1 <unk> w2"]
    messy = [line for text in clean for line in (f"<s>\u00a0{text.replace('unk', 'UNK')} \t</s>\r\n", " \n")]
    train_ngram(clean, tmp_path / "clean.arpa", workers=1)
    train_ngram(messy, tmp_path / "messy.arpa", workers=3)
    assert (tmp_path / "clean.arpa").read_bytes() == (tmp_path / "messy.arpa").read_bytes()


def test_a_failure_leaves_the_old_model_and_nothing_else(tmp_path):
    def failing():
        yield "a b"
        raise UserError("unreadable")

    train_ngram(["a"], tmp_path / "lm.arpa")
    before = (tmp_path / "lm.arpa").read_bytes()
    with pytest.raises(UserError, match="unreadable"):
        train_ngram(failing(), tmp_path / "lm.arpa")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sentences": []}, "no words"),
        ({"sentences": ["", "<s> </s>"]}, "no words"),
        ({"order": 0}, "order must be"),
        ({"order": 10**9}, "order must be"),
        ({"prune": [0, 1, 0]}, "never fall"),
        ({"prune": [-1]}, "0 or more"),
        ({"prune": [0] * 5}, "too many"),
        ({"workers": 0}, "at least 1"),
    ],
)
def test_bad_settings_are_refused(tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        train_ngram(**{"sentences": ["a b"], "output": tmp_path / "lm.arpa"} | options)
    assert not list(tmp_path.iterdir())
