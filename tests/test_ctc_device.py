"""The batched CTC beam. Without a GPU it runs on CPU tensors, with its kernel in Triton's interpreter."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from oracles import ctc_enumerate
from recorded import Recorder
from test_ctc_decoder import LETTERS, SENTENCES, lm_of, noise, spoken  # noqa: F401

from asrkit import CtcDecoder, UserError
from asrkit.lm.fusion import END, STATE, extend_all

pytest.importorskip("triton")
from asrkit.lm.fusion_triton import DeviceFusion
from asrkit.search import ctc_device

# ruff: noqa: F811
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
pytestmark = pytest.mark.usefixtures("where")
needs_gpu = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
MODELS = {
    "words over letters": (["", "|", "a", "b"], ["ab a b", "ba ab", "a a ba"]),
    "words over pieces": (["", "▁a", "b", "▁ba"], ["ab a ba", "ba ab", "a a bab"]),
    "tokens": (["", "▁a", "b", "▁ba"], ["▁a b ▁ba", "▁ba ▁a"]),
    "characters": (["", " ", "a", "bb"], ["a b ▁ a", "b b ▁ b a"]),
}


@pytest.fixture(params=[DEVICE.type])
def where():
    """Puts the device in each test's name, so that `-k cuda` finds them."""


def on_device(decoder, batch):
    return decoder._decode_on_device([torch.as_tensor(x).to(DEVICE) for x in batch])


def assert_same(lists, expected):
    assert [[h.tokens for h in nbest] for nbest in lists] == [[h.tokens for h in nbest] for nbest in expected]
    for nbest, others in zip(lists, expected, strict=True):
        for h, other in zip(nbest, others, strict=True):
            assert h.scores == pytest.approx(other.scores, abs=1e-3)
            assert h.score == pytest.approx(other.score, abs=1e-3)
        for word, other in zip(nbest[0].words, others[0].words, strict=True):
            assert (word.word, word.start, word.end) == (other.word, other.start, other.end)
            assert word.confidence == pytest.approx(other.confidence, abs=1e-4)


@pytest.mark.parametrize("blank", range(4))
def test_a_large_beam_equals_enumeration(blank):
    batch = [noise(blank + frames, frames, 4, scale=1 + frames) for frames in (3, 0, 6, 1, 5)]
    for x, nbest in zip(batch, on_device(CtcDecoder(list("wxyz"), blank, beam=400), batch), strict=True):
        assert {tuple(h.tokens): h.score for h in nbest} == pytest.approx(ctc_enumerate(x, blank), abs=1e-4)


@pytest.mark.parametrize("model", MODELS)
def test_a_wide_beam_finds_what_the_cpu_search_finds(lm_of, model):
    vocabulary, sentences = MODELS[model]
    decoder = CtcDecoder(vocabulary, beam=200, lm=lm_of(sentences), alpha=0.7, beta=1.3)
    batch = [noise(frames, frames, 4) for frames in (5, 0, 2)]
    assert_same(on_device(decoder, batch), decoder.decode_batch(batch))


@pytest.mark.parametrize("beam", [1, 3, 32])
def test_it_prunes_as_the_cpu_search_does(beam, monkeypatch):
    monkeypatch.setattr(ctc_device, "MOST_HISTORY", 150 * beam)  # Several batches.
    decoder, batch = (
        CtcDecoder(LETTERS, beam=beam),
        [noise(n, 9 * n, len(LETTERS), scale=4) for n in range(8)],
    )
    batch[1], batch[2] = batch[1].exp(), batch[2] + 50
    assert_same(on_device(decoder, batch), decoder.decode_batch(batch))


@pytest.mark.parametrize("model", MODELS)
def test_the_cpu_searchs_shortcuts_lose_nothing_that_this_one_finds(lm_of, model):
    vocabulary, sentences = MODELS[model]
    decoder = CtcDecoder(vocabulary, beam=6, lm=lm_of(sentences))
    batch = [noise(seed, 7, 4, scale=2) for seed in range(100)]
    assert_same(on_device(decoder, batch), decoder.decode_batch(batch))


@pytest.mark.parametrize("unit", ["word", "char"])
def test_the_kernel_extends_states_as_numba_does(lm_of, unit):
    random = np.random.default_rng(0)
    vocabulary = ["", " ", "<unk>", "a", "b", "c", "▁a", "▁bc", "ca", "d", "b▁a"]
    words = ["".join(random.choice(list("abc"), random.integers(1, 4))) for _ in range(60)]
    sentences = [" ".join(random.choice(words, 6)) for _ in range(200)]
    lm = lm_of([" ".join(s.replace(" ", "▁")) if unit == "char" else s for s in sentences], order=4)
    fusion = CtcDecoder(vocabulary, lm=lm, alpha=0.7, beta=-0.4, lm_unit=unit).fusion
    expected, kernel = fusion.start.repeat(1000), DeviceFusion(fusion, DEVICE)
    for _ in range(12):
        extend_all(fusion.tables, expected, random.integers(0, len(vocabulary), len(expected)))
    states = torch.tensor(expected.view(np.int64).reshape(-1, 8), device=DEVICE)
    tokens = random.integers(END, len(vocabulary), len(expected))
    extend_all(fusion.tables, expected, tokens)
    kernel.extend_all(states, torch.tensor(tokens, device=DEVICE))
    for name in STATE.names:
        np.testing.assert_allclose(states.cpu().numpy().view(STATE)[name][:, 0], expected[name], atol=1e-9)


def test_a_step_reads_nothing_back(lm_of, monkeypatch):
    decoder = CtcDecoder(LETTERS, lm=lm_of(SENTENCES))
    meta = torch.device("meta")  # Its tensors have no values, so neither reading nor a varying shape works.
    launches = []

    class Kernel:
        def __getitem__(self, grid):
            return lambda *arguments: launches.append(grid)

    monkeypatch.setattr("asrkit.lm.fusion_triton._extend", Kernel())
    batch, settings = [torch.empty(2, len(LETTERS), device=meta)] * 3, decoder._settings(decoder.fusion)[0]
    ctc_device.DeviceBeam(batch, DeviceFusion(decoder.fusion, meta), settings).run()
    assert len(launches) == 2


def test_a_recorded_step_serves_every_frame():
    decoder, batch = CtcDecoder(LETTERS), [noise(n, n, len(LETTERS), scale=3) for n in (12, 7)]
    fusion = decoder.fusion
    search = ctc_device.DeviceBeam(batch, DeviceFusion(fusion, batch[0].device), decoder._settings(fusion)[0])
    search.run(Recorder)
    assert_same(
        [decoder._hypotheses(fusion, *found) for found in search.finished(4)], decoder.decode_batch(batch)
    )


def test_hotwords_and_bad_input_are_left_to_the_cpu():
    decoder, good = CtcDecoder(LETTERS), spoken("ab")
    assert on_device(decoder, [good])[0][0].text == "ab"
    assert on_device(CtcDecoder(LETTERS, hotwords=["ab"]), [good]) is None
    assert on_device(CtcDecoder(LETTERS, beam=10**9), [good]) is None
    for where, value in ((3, 2), np.nan), ((3, 2), np.inf), (3, -np.inf):
        bad = good.copy()
        bad[where] = value
        assert on_device(decoder, [good, bad]) is None
    for bad in good[:, 1:], good[None], good[0]:
        assert on_device(decoder, [good, bad]) is None


def test_the_decoder_imports_no_torch():
    code = (
        "import sys, asrkit; asrkit.CtcDecoder(['', 'a']).decode_batch([]); sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"ASRKIT_TRITON": "1"}, check=True)


@needs_gpu
def test_only_the_switch_sends_a_batch_to_the_gpu(lm_of, monkeypatch):
    decoder = CtcDecoder(LETTERS, lm=lm_of(SENTENCES))
    batch = [torch.tensor(spoken(*x)).cuda() for x in (["the c", {"o": 0.7, "a": 0.3}, "t sat"], ["a dog"])]
    for switch in "0", "1":
        monkeypatch.setenv("ASRKIT_TRITON", switch)
        assert [nbest[0].text for nbest in decoder.decode_batch(batch)] == ["the cat sat", "a dog"]
        assert bool(decoder._on_devices) == (switch == "1")
    with pytest.raises(UserError, match="utterance 1: .* NaN"):
        decoder.decode_batch([batch[0], batch[1] * torch.nan])
