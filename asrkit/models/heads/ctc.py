"""The CTC head: a label or a blank for every frame."""

from torch import Tensor, nn

from asrkit.kernels.ctc import ctc_loss


class CtcHead(nn.Module):
    # Parameters with a row for each token, which fine-tuning matches by token.
    token_rows = ("output.weight", "output.bias")

    def __init__(self, input_dim: int, vocab_size: int) -> None:
        super().__init__()
        self.output = nn.Linear(input_dim, vocab_size)

    def loss(
        self, encoded: Tensor, lengths: Tensor, targets: Tensor, target_lengths: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The batch's summed loss, and the number of labels in it."""
        return ctc_loss(self.output(encoded), targets, lengths, target_lengths).sum(), target_lengths.sum()

    def log_probs(self, encoded: Tensor) -> Tensor:
        """[B, T, D] -> [B, T, V] in float32."""
        return self.output(encoded).float().log_softmax(-1)
