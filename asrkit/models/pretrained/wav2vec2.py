"""wav2vec2, XLS-R, HuBERT and WavLM: their convolutions are the front end, and the rest is the encoder."""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from asrkit.models.layers import valid_frames
from asrkit.models.pretrained import family_class, make_config, unfilled


class Convolutions(nn.Module):
    """Never trained. Each utterance passes alone, because group norm would count a batch's padding."""

    def __init__(self, config: Mapping[str, Any], sample_rate: int = 16000, normalize: bool = True) -> None:
        super().__init__()
        own = make_config(config)
        self.sample_rate, self.normalize = sample_rate, normalize
        self.output_dim, self.hop = own.conv_dim[-1], math.prod(own.conv_stride)
        self.width = 1 + sum((k - 1) * math.prod(own.conv_stride[:i]) for i, k in enumerate(own.conv_kernel))
        self.feature_extractor = unfilled(family_class(config, "FeatureEncoder"), own)
        self.feature_extractor._freeze_parameters()

    def output_lengths(self, samples: Tensor) -> Tensor:
        return ((samples - self.width) // self.hop + 1).clamp(min=0)

    def _alone(self, samples: Tensor) -> Tensor:
        """[samples] -> [T, C]."""
        dtype = next(self.parameters()).dtype
        if len(samples) < self.width:
            return samples.new_zeros(1, self.output_dim, dtype=dtype)
        if self.normalize:
            samples = (samples - samples.mean()) / (samples.var(correction=0) + 1e-7).sqrt()
        # The layers' own forward keeps channels first, which takes a CPU twice as long. x is [1, C, 1, T].
        x = samples.to(dtype)
        for layer in self.feature_extractor.conv_layers:
            conv, norm = layer.conv, getattr(layer, "layer_norm", None)
            if x.ndim == 1:
                frames = x.unfold(0, conv.kernel_size[0], conv.stride[0])
                x = F.linear(frames, conv.weight[:, 0], conv.bias)[None, None].permute(0, 3, 1, 2)
            else:
                weight = conv.weight[:, :, None].contiguous(memory_format=torch.channels_last)
                x = F.conv2d(x, weight, conv.bias, (1, conv.stride[0]))
            if norm is not None:
                x = norm(x) if isinstance(norm, nn.GroupNorm) else norm(x.movedim(1, 3)).movedim(3, 1)
            x = layer.activation(x)
        return x[0, :, 0].T

    def forward(self, audio: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """[B, samples], [B] -> [B, T, C], [B]."""
        rows = [self._alone(row[:count]) for row, count in zip(audio, lengths.tolist(), strict=True)]
        return pad_sequence(rows, batch_first=True), self.output_lengths(lengths)


class Wav2Vec2(nn.Module):
    stride = 1

    def __init__(self, input_dim: int, config: Mapping[str, Any]) -> None:
        super().__init__()
        own = make_config(config)
        self.output_dim = own.hidden_size
        self.feature_projection = unfilled(family_class(config, "FeatureProjection"), own)
        kind = "EncoderStableLayerNorm" if own.do_stable_layer_norm else "Encoder"
        self.encoder = unfilled(family_class(config, kind), own)

    def output_lengths(self, lengths: Tensor) -> Tensor:
        return lengths

    def _run(self, features: Tensor, mask: Tensor | None) -> Tensor:
        projected = self.feature_projection(features)
        projected = projected[0] if isinstance(projected, tuple) else projected
        return self.encoder(projected, attention_mask=mask)[0].float()

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """[B, T, C], [B] -> [B, T, D] in float32, [B]."""
        counts = lengths.clamp(min=1)
        if self.training or not features.is_cpu:
            return self._run(features, valid_frames(counts, features.shape[1])), lengths
        # One utterance keeps a CPU busy, and alone not even its rounding depends on the batch.
        rows = [self._run(row[None, :n], None)[0] for row, n in zip(features, counts.tolist(), strict=True)]
        return pad_sequence(rows, batch_first=True), lengths
