"""Audio files and arrays as mono float32. libsndfile reads what it reads exactly, FFmpeg the rest."""

import os
import re
import stat
import struct
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import numpy as np
import soundfile
import soxr

from asrkit.errors import UserError

if TYPE_CHECKING:
    from asrkit.data.corpus import Utterance

AUDIO_SUFFIXES = (
    ".wav",
    ".flac",
    ".sph",
    ".aiff",
    ".aif",
    ".opus",
    ".ogg",
    ".oga",
    ".mp3",
    ".m4a",
    ".aac",
    ".webm",
)
RAW_RATE = 16_000  # Headerless .raw files are taken to be AN4's: 16-bit mono at this rate.
SLACK = 0.1  # Seconds by which a stated duration may be off, through rounding or a codec's padding.
_BLOCK = 1 << 20  # Samples of each channel that are held at once.


class AudioError(UserError):
    """Input that is missing, corrupt or not usable as asked."""


class AudioInfo(NamedTuple):
    duration: float
    rate: int
    channels: int
    cut_short: bool = False  # Its header promises more than it holds.


def to_waveform(array: Any, its_rate: int, rate: int) -> np.ndarray:
    """[samples], or two axes of which the shorter is the channels -> float32 [samples] at `rate`.

    Integers are scaled by their type's range, never by their peak.
    """
    return joined(stream_array(array, its_rate, rate))


def stream_array(array: Any, its_rate: int, rate: int) -> Iterator[np.ndarray]:
    """`to_waveform` a block at a time."""
    samples = np.asarray(array)
    if not its_rate or not its_rate > 0:
        raise AudioError(f"an audio array needs its sample rate, above 0, but got {its_rate}")
    if samples.ndim not in (1, 2):
        raise AudioError(f"audio must have one or two axes, but its shape is {samples.shape}")
    if samples.dtype.kind != "f" and samples.dtype not in (np.int8, np.int16, np.int32, np.uint8):
        raise AudioError(f"audio must be floats, int16, int32 or 8-bit, but its type is {samples.dtype}")
    rows = samples[None] if samples.ndim == 1 else samples if len(samples) < samples.shape[1] else samples.T
    starts = range(0, rows.shape[1] if rows.size else 0, _BLOCK)
    return _converted((rows[:, start : start + _BLOCK] for start in starts), its_rate, rate)


def _converted(blocks: Iterable[np.ndarray], its_rate: int, rate: int) -> Iterator[np.ndarray]:
    """[channels, samples] -> float32 [samples]. One resampler runs through, so nothing drifts or clicks."""
    resampler = None if its_rate == rate else soxr.ResampleStream(its_rate, rate, 1)
    for block in blocks:
        floats = block.astype(np.float32, copy=False)
        if block.dtype.kind != "f":
            floats = floats / 2 ** (8 * block.itemsize - 1) - int(block.dtype == np.uint8)
        samples = np.ascontiguousarray(_mix(floats))
        if not np.isfinite(samples).all():
            raise AudioError("the audio has samples that are NaN or infinite")
        yield resampler.resample_chunk(samples) if resampler else samples
    if resampler:
        yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)


def joined(blocks: Iterable[np.ndarray]) -> np.ndarray:
    parts = list(blocks) or [np.zeros(0, np.float32)]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _mix(channels: np.ndarray) -> np.ndarray:
    # Adding whole rows is many times faster than a mean across interleaved samples.
    return channels[0] if len(channels) == 1 else sum(channels[1:], channels[0]) / len(channels)


class Recording:
    """An open audio file."""

    rate: int
    channels: int
    compressed: bool
    cut_short = False

    @property
    def duration(self) -> float:
        raise NotImplementedError

    def verify(self) -> None:
        """Raise for damage that is cheap to find, though the header does not show it."""

    def _frames(self, start: int, count: int | None) -> Iterator[np.ndarray]:
        """Blocks of float32 [channels, samples], at most `count` samples in all."""
        raise NotImplementedError

    def read(
        self, rate: int, offset: float | None, duration: float | None, channel: int | None
    ) -> np.ndarray:
        """float32 [samples]. With no offset, a duration that nearly reaches the end means all of the file."""
        return joined(self.blocks(rate, offset, duration, channel))

    def blocks(
        self, rate: int, offset: float | None, duration: float | None, channel: int | None
    ) -> Iterator[np.ndarray]:
        """`read` a block at a time."""
        if channel is not None and not 0 <= channel < self.channels:
            raise AudioError(f"there is no channel {channel}: the file has {self.channels}, counted from 0")
        if not (0 <= (offset or 0) < np.inf and 0 <= (duration or 0) < np.inf):
            raise AudioError(f"offset {offset} and duration {duration} must be seconds, at least 0")
        rows = slice(None) if channel is None else slice(channel, channel + 1)
        return _converted((block[rows] for block in self._segment(offset, duration)), self.rate, rate)

    def _segment(self, offset: float | None, duration: float | None) -> Iterator[np.ndarray]:
        start = round((offset or 0) * self.rate)
        count = None if duration is None else round(duration * self.rate)
        slack = round(SLACK * self.rate) if offset is None else 0
        seen, beyond = 0, []
        for block in self._frames(start, None if count is None else count + slack):
            wanted = block.shape[1] if count is None else max(count - seen, 0)
            seen += block.shape[1]
            yield block[:, :wanted]
            if wanted < block.shape[1]:
                beyond.append(block[:, wanted:])
        if count is not None and seen < count + slack:
            yield from beyond
        if start and count != 0 and not seen:
            raise AudioError(f"the segment starts at {offset:g} s, after the end of the audio")


class _Sndfile(Recording):
    def __init__(self, sound: soundfile.SoundFile) -> None:
        self.sound, self.rate, self.channels = sound, sound.samplerate, sound.channels
        self.compressed = sound.format in ("FLAC", "OGG")

    @property
    def duration(self) -> float:
        return self.sound.frames / self.rate

    def verify(self) -> None:
        if self.sound.format == "FLAC":
            list(self._frames(self.sound.frames - 1, 1))
        elif self.sound.subtype in ("FLOAT", "DOUBLE"):
            for block in self.sound.blocks(_BLOCK, dtype="float32"):
                to_waveform(block.ravel(), self.rate, self.rate)
        elif stated := re.search(r"data : (\d+) \(should be", self.sound.extra_info):
            self.cut_short = int(stated[1]) < 2**31 - 2**16  # Larger ones stand for "unknown".

    def _frames(self, start: int, count: int | None) -> Iterator[np.ndarray]:
        left = max(self.sound.frames - start, 0)
        if start and left:
            self.sound.seek(start)
        for wanted in range(left if count is None else min(count, left), 0, -_BLOCK):
            yield self.sound.read(min(wanted, _BLOCK), "float32", always_2d=True).T


class _Ffmpeg(Recording):
    compressed = True

    def __init__(self, file: IO[bytes], stack: ExitStack) -> None:
        import av

        @stack.push
        def translate(kind: object, error: BaseException | None, trace: object) -> None:
            if isinstance(error, av.FFmpegError):
                raise AudioError(f"not audio, or damaged ({error.strerror})") from None

        file.seek(0)
        # With no protocol allowed, a playlist cannot make FFmpeg open anything else.
        options = {"protocol_whitelist": "none", "ignore_length": "1"}
        self.container = stack.enter_context(av.open(file, "r", options=options, metadata_errors="ignore"))
        if not self.container.streams.audio or not self.container.streams.audio[0].codec_context:
            raise AudioError("it has no audio track")
        self.stream = self.container.streams.audio[0]
        self.decoded = self._decode()
        self.first = next(self.decoded, None)
        if self.first is None:
            raise AudioError("not audio, or damaged (nothing in it decodes)")
        self.rate, self.channels = self.first.sample_rate, self.first.layout.nb_channels
        self.convert = av.AudioResampler("flt", self.first.layout, self.rate)

    def _decode(self) -> Iterator[Any]:
        import av

        damage = None
        for packet in self.container.demux(self.stream):
            try:
                frames = packet.decode()
            except av.InvalidDataError as error:
                # Harmless if it is a tag between joined MP3s, or if nothing follows it.
                damage = damage if re.search(b"ID3|TAG", bytes(packet)) else error
                continue
            if damage and frames and packet.size:
                raise damage
            yield from frames

    @property
    def duration(self) -> float:
        """Counted from the packets, since headers often hold an estimate."""
        assert self.first is not None and self.stream.time_base
        tick, stated = self.stream.time_base, self.stream.duration or 0
        start = end = self.first.pts or 0
        for packet in self.container.demux(self.stream):
            end = (end if packet.pts is None else packet.pts) + (packet.duration or 0)
        # A true header is the more exact, as it leaves out the last packet's padding.
        return float(tick * (stated if 0 <= (end - start - stated) * tick < SLACK else end - start))

    def _frames(self, start: int, count: int | None) -> Iterator[np.ndarray]:
        assert self.first is not None and self.stream.time_base
        tick, zero = self.stream.time_base, self.first.pts or 0
        frames, position = chain([self.first], self.decoded), 0
        if start > 2 * self.rate and self.container.format.name != "nistsphere":
            # A second early: lossy decoders need earlier packets to settle.
            self.container.seek(zero + int((start / self.rate - 1) / tick), stream=self.stream)
            decoded = self._decode()
            if (landed := next(decoded, None)) is None:
                return
            frames, position = chain([landed], decoded), round((landed.pts - zero) * tick * self.rate)
        pieces: list[np.ndarray] = []
        given, end = start, np.inf if count is None else start + count
        for frame in frames:
            if (frame.sample_rate, frame.layout.nb_channels) != (self.rate, self.channels):
                raise AudioError("its sample rate or channel count changes midway")
            wanted = slice(max(start - position, 0), int(min(end - position, frame.samples)))
            for piece in self.convert.resample(frame) if position + frame.samples > start else ():
                pieces.append(piece.to_ndarray().reshape(-1, self.channels)[wanted])
            position += frame.samples
            if position >= end:
                break
            if position >= given + _BLOCK:
                yield np.concatenate(pieces).T
                pieces, given = [], position
        if pieces:
            yield np.concatenate(pieces).T


def _wav_understates(file: IO[bytes], size: int) -> bool:
    """Whether samples go on past the stated end, as when a recorder stops before it mends its header."""
    position, name = 12, b""
    while name != b"data" and position + 8 <= size:
        file.seek(position)
        name, length = struct.unpack("<4sI", file.read(8))
        position += 8 + length
    if name != b"data" or size - position < 512:
        return False
    file.seek(position)
    after = file.read(9).removeprefix(b"\0")
    is_chunk = re.match(rb"[\w ]{4}", after) and int.from_bytes(after[4:8], "little") <= size - position
    return not (is_chunk or after.startswith(b"ID3"))


def _open_sndfile(file: IO[bytes], path: str | Path, size: int) -> soundfile.SoundFile | None:
    """The file in libsndfile, unless that cannot read it or would believe a false length."""
    head, suffix = file.read(18), os.fspath(path)[-4:].lower()
    if head.startswith(b"OggS"):
        file.seek(max(size - (1 << 16), 0))
        serials = re.findall(rb"OggS\0.{9}(.{4})", file.read(), re.DOTALL)
        if serials and serials[-1] != head[14:]:  # libsndfile would stop after the first.
            raise AudioError("several Ogg streams are joined in it; convert it to FLAC")
    if suffix == ".raw":
        file.seek(0)
        data = file.read(min(size, 1 << 16) // 2 * 2)
        # Both byte orders are in use; the wrong one turns speech into loud noise.
        little, big = (np.abs(np.diff(np.frombuffer(data, t).astype(int))).sum() for t in ("<i2", ">i2"))
        return soundfile.SoundFile(path, "r", RAW_RATE, 1, "PCM_16", "BIG" if big < little else "LITTLE")
    is_mpeg = head.startswith((b"ID3", b"\xff")) or (suffix == ".mp3" and not head.startswith(b"RIFF"))
    if is_mpeg or (head.startswith(b"RIFF") and _wav_understates(file, size)):
        return None
    with suppress(soundfile.LibsndfileError):
        sound = soundfile.SoundFile(os.fsencode(path))
        if sound.frames < 2**40 and (sound.frames or sound.format not in ("FLAC", "OGG")):
            return sound
        sound.close()
    return None


@contextmanager
def naming(path: str | Path) -> Iterator[int]:
    """Gives the file's size. Any failure to open or decode it in the block is an AudioError that names it."""
    try:
        status = os.stat(path)  # noqa: PTH116
        if not stat.S_ISREG(status.st_mode) or not status.st_size:
            raise AudioError("the file is empty" if stat.S_ISREG(status.st_mode) else "not a file")
        yield status.st_size
    except soundfile.LibsndfileError as error:
        raise AudioError(f"{path}: damaged audio ({error.error_string})") from None
    except (ValueError, OSError) as error:
        raise AudioError(f"{path}: {getattr(error, 'strerror', None) or error}") from None


@contextmanager
def open_audio(path: str | Path) -> Iterator[Recording]:
    with naming(path) as size, open(path, "rb") as file, ExitStack() as stack:  # noqa: PTH123
        sound = _open_sndfile(file, path, size)
        yield _Ffmpeg(file, stack) if sound is None else _Sndfile(stack.enter_context(sound))


def probe(path: str | Path, verify: bool = False) -> AudioInfo:
    """A file's true length, rate and channel count, without decoding it."""
    with open_audio(path) as recording:
        if verify:
            recording.verify()
        return AudioInfo(recording.duration, recording.rate, recording.channels, recording.cut_short)


def read_audio(
    path: str | Path,
    rate: int,
    offset: float | None = 0.0,
    duration: float | None = None,
    channel: int | None = None,
) -> np.ndarray:
    """A file or a segment of it as float32 [samples] at `rate`; all channels mixed unless one is named."""
    with open_audio(path) as recording:
        return recording.read(rate, offset, duration, channel)


def stream_audio(
    path: str | Path,
    rate: int,
    offset: float | None = 0.0,
    duration: float | None = None,
    channel: int | None = None,
) -> Iterator[np.ndarray]:
    """`read_audio` a block at a time."""
    with open_audio(path) as recording:
        yield from recording.blocks(rate, offset, duration, channel)


def read_utterance(utterance: "Utterance", rate: int) -> np.ndarray:
    return read_audio(utterance.audio, rate, utterance.offset, utterance.duration or None, utterance.channel)


def stream_utterance(utterance: "Utterance", rate: int) -> Iterator[np.ndarray]:
    return stream_audio(
        utterance.audio, rate, utterance.offset, utterance.duration or None, utterance.channel
    )


def walk(folder: str | Path, skip: tuple[Path, ...] = ()) -> Iterator[Path]:
    """The visible files below a folder, in a fixed order. Each linked folder is entered once."""
    seen = set(map(os.path.realpath, skip))
    for parent, folders, names in os.walk(folder, followlinks=True):
        real = os.path.realpath(parent)
        fresh = real not in seen
        seen.add(real)
        folders[:] = sorted(name for name in folders if fresh and not name.startswith((".", "__MACOSX")))
        base = Path(parent)
        yield from (base / name for name in sorted(names) if fresh and not name.startswith("."))


def find_audio(folder: str | Path) -> list[Path]:
    """Every audio file below a folder, in a fixed order."""
    if not Path(folder).is_dir():
        raise UserError(f"{folder}: no such folder")
    return [path for path in walk(folder) if path.name.lower().endswith(AUDIO_SUFFIXES)]
