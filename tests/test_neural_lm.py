"""The neural LM and its folder, and the attention head's loss with and without it."""

import json

import pytest
import torch

from asrkit.errors import UserError
from asrkit.lm.neural import NeuralLm, load_neural_lm, save_neural_lm
from asrkit.models.heads.attention import AttentionHead

TOKENS = ["<blank>", "a", "b", "▁"]
TARGETS, LENGTHS = torch.tensor([[1, 2, 2, 3], [2, 1, 0, 0], [0, 0, 0, 0]]), torch.tensor([4, 2, 0])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_the_loss_sums_each_label_and_the_end_as_stepping_does():
    lm, expected = NeuralLm(4, 8).eval(), 0
    for row, length in zip(TARGETS.tolist(), LENGTHS, strict=True):
        memory, sentence = lm.empty_memory(1), [0, *row[:length], 0]
        for last, token in zip(sentence, sentence[1:], strict=False):
            expected -= lm.output(lm.step(torch.tensor([last]), memory)).log_softmax(1)[0, token].item()
    loss, count = lm({"targets": TARGETS, "target_lengths": LENGTHS})["lm"]
    assert loss.item() == pytest.approx(expected, abs=1e-4)
    assert count == 9


def test_a_saved_lm_scores_the_same_and_only_over_its_own_tokens(tmp_path):
    lm = NeuralLm(4, 8).eval()
    save_neural_lm(lm, TOKENS, tmp_path)
    assert load_neural_lm(tmp_path, TOKENS).log_probs(TARGETS, LENGTHS).equal(lm.log_probs(TARGETS, LENGTHS))
    with pytest.raises(UserError, match="other tokens"):
        load_neural_lm(tmp_path, ["<blank>", "b", "a", "▁"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "another release"),
        ({"format": None}, "not a neural LM"),
        ({"model": {"vocab_size": 4, "dim": 10**6, "layers": 2}}, "damaged"),
        ({"model": {"vocab_size": 4, "dim": 8, "layers": 10**9}}, "damaged"),
        ({"model": []}, "damaged"),
    ],
)
def test_a_wrong_config_is_one_clear_error(change, message, tmp_path):
    save_neural_lm(NeuralLm(4, 8), TOKENS, tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_bytes()) | change))
    with pytest.raises(UserError, match=message):
        load_neural_lm(tmp_path, TOKENS)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_truncated_or_missing_file_is_one_clear_error(name, tmp_path):
    save_neural_lm(NeuralLm(4, 8), TOKENS, tmp_path)
    for damage in (lambda file: file.write_bytes(file.read_bytes()[:50]), lambda file: file.unlink()):
        damage(tmp_path / name)
        with pytest.raises(UserError, match=str(tmp_path)):
            load_neural_lm(tmp_path, TOKENS)


def test_the_attention_loss_ignores_padding_and_takes_empty_utterances():
    head, encoded, frames = (
        AttentionHead(16, 4, 2, 2, 32).eval(),
        torch.randn(3, 7, 16),
        torch.tensor([7, 3, 0]),
    )
    alone = [
        head.loss(encoded[[i], : max(1, frames[i])], frames[[i]], TARGETS[[i], : LENGTHS[i]], LENGTHS[[i]])[0]
        for i in range(3)
    ]
    loss, count = head.loss(encoded, frames, TARGETS, LENGTHS)
    assert loss.item() == pytest.approx(sum(alone).item(), abs=1e-4)
    assert count == LENGTHS.sum() + 2  # The row without frames has no end to predict.


def test_deep_fusion_trains_the_gate_and_leaves_the_lm_frozen():
    head = AttentionHead(16, 4, 1, 2, 32, dropout=0, fusion_lm=NeuralLm(4, 8, dropout=0.5).config).train()
    batch = torch.randn(3, 7, 16), torch.tensor([7, 3, 1]), TARGETS, LENGTHS
    before = {name: weight.clone() for name, weight in head.named_parameters()}
    optimiser = torch.optim.Adam(head.parameters(), 0.01)
    for _ in range(3):
        head.loss(*batch)[0].backward()
        optimiser.step()
    frozen = {name for name, weight in head.named_parameters() if weight.equal(before[name])}
    assert frozen == {name for name in before if name.startswith("lm.")} and not head.lm.training
    loss = head.loss(*batch)[0]
    head.lm.embedding.weight.normal_()
    assert head.loss(*batch)[0] != loss
