"""The CTC prefix scorer, on each of its recurrences, against enumeration and torch's loss."""

import itertools
import math
import os
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from oracles import WORKED_EXAMPLE, ctc_enumerate, ctc_prefix_score

from asrkit.kernels.ctc_prefix import extend, extend_by_sums
from asrkit.search.scorers import ctc_prefix
from asrkit.search.scorers.ctc_prefix import CtcPrefixScorer


@pytest.fixture(params=["numba", "sums"])
def recurrence(request, monkeypatch):
    if request.param == "sums":
        monkeypatch.setattr(ctc_prefix, "extend", lambda *args: extend_by_sums(*args[:3]))


def follow(log_probs, lengths, sentences):
    """The prefix's and the whole sentence's score after each label: 2 x [U, B, sentences]."""
    device, batch = log_probs.device, len(lengths)
    scorer = CtcPrefixScorer(log_probs.float(), torch.tensor(lengths, device=device))
    scorer.start(batch, len(sentences))
    total, prefixes, wholes = 0, [], []
    for tokens in torch.tensor(sentences, device=device).repeat(batch, 1).T:
        total = total + scorer.score(tokens[:, None])[:, 0].double()
        scorer.advance(torch.arange(len(tokens), device=device), tokens)
        prefixes.append(total)
        wholes.append(total + scorer.final())
    return [torch.stack(scores).view(-1, batch, len(sentences)).cpu() for scores in (prefixes, wholes)]


def check_against_enumeration(device="cpu", lengths=(6, 4, 1, 0)):
    log_probs = torch.randn(len(lengths), 6, 3, generator=torch.Generator().manual_seed(1)).log_softmax(2)
    sentences = list(itertools.product([1, 2], repeat=3))
    prefixes, wholes = follow(log_probs.to(device), lengths, sentences)
    for b, length in enumerate(lengths):
        totals = ctc_enumerate(log_probs[b, :length])
        for (k, sentence), u in itertools.product(enumerate(sentences), range(3)):
            assert prefixes[u, b, k].item() == pytest.approx(
                ctc_prefix_score(totals, sentence[: u + 1]), abs=1e-4
            )
            assert wholes[u, b, k].item() == pytest.approx(totals.get(sentence[: u + 1], -math.inf), abs=1e-4)


def check_against_torch(device="cpu"):
    torch.manual_seed(0)
    log_probs, targets = (4 * torch.randn(1, 1200, 6)).log_softmax(2), torch.randint(1, 6, (1, 150))
    expected = F.ctc_loss(log_probs.double().transpose(0, 1), targets, [1200], [150], reduction="sum")
    assert follow(log_probs.to(device), [1200], targets.tolist())[1][-1].item() == pytest.approx(
        -expected.item(), 1e-5
    )


def test_worked_example(recurrence):
    _, wholes = follow(torch.tensor(np.log(WORKED_EXAMPLE))[None], [4], [(1, 2), (1, 1)])
    assert wholes[1, 0].exp().tolist() == pytest.approx([0.4668, 0.0620], abs=5e-5)


def test_scores_equal_enumeration_with_repeats_padding_and_too_few_frames(recurrence):
    check_against_enumeration()


def test_a_long_sentence_scores_as_torch_scores_it(recurrence):
    check_against_torch()


def test_lengths_and_shapes_cannot_take_the_kernel_out_of_bounds():
    x = -torch.rand(2, 3)
    assert extend(x, x, x, torch.tensor([99, -5])).equal(extend(x, x, x, torch.tensor([3, 0])))
    with pytest.raises(ValueError, match="needs"):
        extend(x, x[:, :2], x, torch.tensor([3, 3]))


def test_triton_kernel_in_the_interpreter():
    pytest.importorskip("triton")
    # The interpreter must be chosen before Triton is first imported.
    subprocess.run([sys.executable, __file__], env={**os.environ, "TRITON_INTERPRET": "1"}, check=True)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("triton", ["0", "1"])
def test_on_a_gpu(triton, monkeypatch):
    monkeypatch.setenv("ASRKIT_TRITON", triton)
    check_against_enumeration("cuda")
    check_against_torch("cuda")


if __name__ == "__main__":
    from asrkit.kernels.ctc_prefix import cuda

    ctc_prefix.extend = partial(cuda.extend, block=4)  # Six frames then cross from one block to the next.
    with np.errstate(all="ignore"):
        check_against_enumeration(lengths=(6, 2))
