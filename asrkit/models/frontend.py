"""From samples to normalised log-mel features."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchaudio.compliance.kaldi import get_mel_banks

from asrkit.errors import UserError
from asrkit.models.layers import valid_frames

PREEMPHASIS = 0.97


class LogMel(nn.Module):
    """Kaldi's filterbank (25 ms Povey windows every 10 ms, no dither), for a whole batch at once."""

    window: Tensor
    banks: Tensor
    mean: Tensor
    std: Tensor

    def __init__(self, sample_rate: int = 16000, mels: int = 80, center: bool = False) -> None:
        """`center` takes each utterance's own mean away, and with it the gain and the microphone."""
        super().__init__()
        self.center = center
        if not 4000 <= sample_rate <= 96000 or not 16 <= mels <= 256:
            raise UserError("the front end takes a sample_rate of 4000 to 96000, and 16 to 256 mels")
        self.sample_rate, self.output_dim = sample_rate, mels
        self.width, self.hop = sample_rate // 40, sample_rate // 100
        self.points = 1 << (self.width - 1).bit_length()
        banks, _ = get_mel_banks(mels, self.points, sample_rate, 20.0, 0.0, 100.0, -500.0, 1.0)
        # Kaldi works on 16-bit sample values.
        window = torch.hann_window(self.width, periodic=False) ** 0.85 * 32768
        self.register_buffer("window", F.pad(window, (0, self.points - self.width)), persistent=False)
        self.register_buffer("banks", F.pad(banks, (0, 1)).T.contiguous(), persistent=False)
        self.register_buffer("mean", torch.zeros(mels))
        self.register_buffer("std", torch.ones(mels))

    def output_lengths(self, samples: Tensor) -> Tensor:
        return ((samples - self.width) // self.hop + 1).clamp(min=0)

    def spectrum(self, audio: Tensor) -> Tensor:
        """[B, samples] -> [B, T, frequencies, 2]. Each frame is a linear function of its own samples."""
        means = audio.unfold(1, self.width, self.hop).mean(2, keepdim=True)
        # The window is zero at a frame's first sample, so one pass can emphasise every frame.
        emphasised = audio.add(F.pad(audio, (1, -1)), alpha=-PREEMPHASIS)
        emphasised = F.pad(emphasised, (0, self.points - self.width))
        frames = emphasised.unfold(1, self.points, self.hop).clone(memory_format=torch.contiguous_format)
        frames.sub_((1 - PREEMPHASIS) * means).mul_(self.window)
        return torch.view_as_real(torch.fft.rfft(frames))

    def filterbank(self, audio: Tensor) -> Tensor:
        """[B, samples] in -1..1 -> [B, T, mels], always in float32."""
        with torch.autocast(audio.device.type, enabled=False):
            spectrum = self.spectrum(F.pad(audio, (0, max(0, self.width - audio.shape[1])))).square_()
            power = spectrum[..., 0] + spectrum[..., 1]
            return (power @ self.banks).clamp_(min=torch.finfo(torch.float32).eps).log_()

    def _floored(self, audio: Tensor) -> Tensor:
        # Digital silence would lie far below any recording; lift it to about the noise of 16-bit audio.
        return self.filterbank(audio).clamp_(min=0)

    def fit(self, waveforms: Iterable[Tensor]) -> None:
        """Take the normalising statistics from a sample of the training audio."""
        features = torch.cat([self._floored(waveform[None])[0] for waveform in waveforms])
        self.mean.copy_(features.mean(0))
        # Bands that are empty in training, as in telephone speech, must not be blown up.
        self.std.copy_(features.std(0, correction=0).clamp(min=1.0))

    def forward(self, audio: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """[B, samples], [B] -> [B, T, mels], [B]."""
        features, frames, mean = self._floored(audio), self.output_lengths(lengths), self.mean
        if self.center:
            valid = valid_frames(frames, features.shape[1])[..., None]
            mean = (features * valid).sum(1, keepdim=True) / frames.clamp(min=1)[:, None, None]
        return features.sub_(mean).div_(self.std), frames
