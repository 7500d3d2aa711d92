import jiwer
import pytest
from hypothesis import given
from hypothesis import strategies as st

from asrkit.errors import UserError
from asrkit.text.scoring import Counts, Score, alignment, score

sentences = st.lists(st.sampled_from(["a", "b", "ab", "bé", "cab"]), max_size=8).map(" ".join)
pairs = st.lists(st.tuples(sentences, sentences), min_size=1, max_size=5)


def counts_of(output):
    return Counts(output.hits, output.substitutions, output.deletions, output.insertions)


def edit_distance(first, second):
    row = list(range(len(second) + 1))
    for i, a in enumerate(first, 1):
        previous, row = row, [i]
        for j, b in enumerate(second):
            row.append(min(previous[j] + (a != b), previous[j + 1] + 1, row[j] + 1))
    return row[-1]


@given(pairs)
def test_counts_equal_jiwer_and_the_textbook_distance(pairs):
    references, hypotheses = map(list, zip(*pairs, strict=True))
    result = score(references, hypotheses)
    assert result.words == counts_of(jiwer.process_words(references, hypotheses))
    assert result.chars == counts_of(jiwer.process_characters(references, hypotheses))
    assert result.words.errors == sum(edit_distance(r.split(), h.split()) for r, h in pairs)
    assert sum((score([r], [h]) for r, h in pairs), Score()) == result


def test_a_long_transcript_has_jiwers_total():
    reference = " ".join(f"w{n * n % 89}" for n in range(6000))
    hypothesis = " ".join(f"w{n * n % 89 + (n % 7 == 0)}" for n in range(300, 6100) if n % 31)
    result = score([reference], [hypothesis])
    assert result.words.errors == counts_of(jiwer.process_words(reference, hypothesis)).errors
    assert result.chars.errors == counts_of(jiwer.process_characters(reference, hypothesis)).errors


def test_a_rate_is_total_edits_over_total_length():
    result = score(["a", "a b c d e f g", "x y", ""], ["b", "a b c d e f g", "", "um er"])
    assert result.words == Counts(hits=7, substitutions=1, deletions=2, insertions=2)
    assert (result.words.rate, result.wrong_utterances, result.headline) == (0.5, 3, "wer")
    assert score([""], ["a b"]).words.rate == 2


def test_chinese_is_scored_by_characters_whatever_its_spaces():
    result = score(["今天 天气 很好", "你 好"], ["今天天 气真好", "你好"])
    assert (result.headline, result.wrong_utterances) == ("cer", 1)
    assert result.chars == result.counts() == Counts(hits=7, substitutions=1)
    assert "WER" not in result.summary()
    assert score(["น้ำ ดี"], ["น้ำดี"]).counts() == Counts(hits=5)


def test_mixed_text_counts_chinese_characters_and_english_words():
    result = score(["我用 new phone 打电话"], ["我 用new fone打电"])
    assert result.headline == "mer"
    assert result.mixed == Counts(hits=5, substitutions=1, deletions=1)
    assert score(["word " * 200 + "中"], ["word"]).headline == "wer"


def test_phones_have_their_own_rate():
    result = score(["h# sh iy"], ["h# s iy"], phones=True)
    assert result.as_dict()["per"] == pytest.approx(1 / 3)
    assert result.summary().startswith("PER 33.33 %")


def test_unpaired_texts_are_refused():
    for references, hypotheses in [(["a"], []), ("ab", "ab")]:
        with pytest.raises(UserError):
            score(references, hypotheses)


def test_alignments_line_up_and_wrap():
    assert alignment("the cat sat on it", "so the bat sat it").splitlines() == [
        "REF: ** the cat sat on it",
        "HYP: so the bat sat ** it",
        "     I      S       D",
    ]
    assert alignment("你好吗", "你 吗").splitlines() == ["REF: 你 好 吗", "HYP: 你 ** 吗", "        D"]
    assert alignment("", "").splitlines()[:2] == ["REF:", "HYP:"]
    lines = alignment("word " * 100, "", width=40).split("\n")
    assert max(map(len, lines)) <= 40
    assert "".join(lines[::3]).count("word") == "".join(lines[2::3]).count("D") == 100
