import shutil
import struct
import subprocess

import numpy as np
import pytest
import soundfile

from asrkit.data.audio import AudioError, find_audio, probe, read_audio, read_utterance, to_waveform
from asrkit.data.corpus import Utterance

needs_ffmpeg = pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs ffmpeg")


def sweep(seconds, rate=16000):
    """A rising tone, so that a shift in time shows."""
    time = np.arange(round(seconds * rate)) / rate
    return (0.4 * np.sin(2 * np.pi * (200 + 60 * time) * time)).astype(np.float32)


def error(a, b):
    return np.sqrt(np.mean((a - b) ** 2))


def encode(tmp_path, name, seconds, *options, piped=False):
    soundfile.write(tmp_path / "in.wav", sweep(seconds), 16000)
    command = [
        "ffmpeg",
        "-v",
        "error",
        "-i",
        tmp_path / "in.wav",
        *options,
        "-" if piped else tmp_path / name,
    ]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    if piped:
        (tmp_path / name).write_bytes(output)
    return tmp_path / name


@pytest.mark.parametrize("rate", [16000, 44100])
def test_one_signal_in_every_sample_type_gives_the_same_waveform(tmp_path, rate):
    quiet = (sweep(0.5, rate) * 3000).astype(np.int16)
    pcm = np.stack([quiet, quiet // 2], axis=1)
    expected = to_waveform(pcm, rate, 16000)
    assert expected.dtype == np.float32 and len(expected) == 8000
    assert expected.max() == pytest.approx(0.75 * 1200 / 32768, rel=0.02)
    for subtype in ("PCM_16", "PCM_24", "PCM_32", "FLOAT"):
        soundfile.write(tmp_path / "a.wav", pcm / 32768 if subtype == "FLOAT" else pcm, rate, subtype)
        np.testing.assert_array_equal(read_audio(tmp_path / "a.wav", 16000), expected)
    for array in (pcm.T, pcm / 32768, pcm.astype(np.int32) << 16):
        np.testing.assert_array_equal(to_waveform(array, rate, 16000), expected)


@pytest.mark.parametrize(
    ("array", "rate", "cause"),
    [
        ([1, 2], 8000, "int64"),
        ([0.0], None, "rate"),
        ([np.nan], 8000, "NaN"),
        (np.zeros((1, 1, 1)), 8000, "axes"),
    ],
)
def test_arrays_that_cannot_be_trusted_are_refused(array, rate, cause):
    with pytest.raises(AudioError, match=cause):
        to_waveform(array, rate, 16000)


@needs_ffmpeg
@pytest.mark.parametrize("name", ["a.WAV", "a.flac", "a.mp3", "a.ogg", "a.opus", "a.m4a"])
def test_each_codec_gives_the_signal_its_length_and_its_segments(tmp_path, name):
    path = encode(tmp_path, name, 8, "-ar", "48000" if name == "a.opus" else "44100", "-ac", "2")
    whole = read_audio(path, 16000)
    assert len(whole) / 16000 == pytest.approx(8, abs=0.03)
    assert probe(path).duration == pytest.approx(8, abs=0.03)
    scale = np.std(whole) / np.std(sweep(8))  # FFmpeg may lower the level as it makes two channels of one.
    assert error(whole[:127000], scale * sweep(8)[:127000]) < 0.03
    for offset in (0.5, 6.25):
        part = read_audio(path, 16000, offset, 1.0)
        assert len(part) == 16000
        assert error(part, whole[round(offset * 16000) :][:16000]) < 0.02
    with pytest.raises(AudioError, match="after the end"):
        read_audio(path, 16000, 20.0, 1.0)


@needs_ffmpeg
@pytest.mark.parametrize("options", ["-f mp3 -q:a 2", "-f wav", "-f flac", "-f adts"])
def test_files_written_to_a_pipe_have_their_true_length(tmp_path, options):
    path = encode(tmp_path, "piped." + options.split()[1], 5, *options.split(), piped=True)
    heard = len(read_audio(path, 16000)) / 16000
    assert heard == pytest.approx(5, abs=0.15)
    assert probe(path).duration == pytest.approx(heard, abs=0.01)


@needs_ffmpeg
def test_files_joined_end_to_end_are_read_whole_or_refused(tmp_path):
    for name in ("mp3", "opus"):
        parts = [encode(tmp_path, f"{n}.{name}", 2).read_bytes() for n in range(2)]
        (tmp_path / f"joined.{name}").write_bytes(b"".join(parts))
    assert len(read_audio(tmp_path / "joined.mp3", 16000)) / 16000 == pytest.approx(4, abs=0.25)
    with pytest.raises(AudioError, match="several Ogg streams"):
        read_audio(tmp_path / "joined.opus", 16000)


def test_an_mp3_cut_in_half_has_half_its_stated_length(tmp_path):
    path = tmp_path / "a.mp3"
    soundfile.write(path, sweep(6), 16000, bitrate_mode="CONSTANT", compression_level=0.5)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert probe(path).duration == pytest.approx(3, abs=0.15)
    assert len(read_audio(path, 16000)) / 16000 == pytest.approx(probe(path).duration, abs=0.05)


@pytest.mark.parametrize("stated", [0, 1000, 10**6, 2**32 - 1])
def test_a_wav_header_with_a_false_length_loses_nothing(tmp_path, stated):
    path = tmp_path / "a.wav"
    soundfile.write(path, sweep(1), 16000)
    expected, data = read_audio(path, 16000), path.read_bytes()
    path.write_bytes(data[:40] + struct.pack("<I", stated) + data[44:])
    np.testing.assert_array_equal(read_audio(path, 16000), expected)
    assert probe(path).duration == 1
    assert probe(path, verify=True).cut_short == (stated == 10**6)


def test_a_tag_after_the_samples_is_not_heard(tmp_path):
    path = tmp_path / "a.wav"
    soundfile.write(path, sweep(1), 16000)
    path.write_bytes(path.read_bytes() + b"LIST" + struct.pack("<I", 2000) + bytes(2000))
    assert len(read_audio(path, 16000)) == 16000


def test_each_side_of_a_mu_law_sphere_call_can_be_read(tmp_path):
    sides = np.stack([sweep(1, 8000), np.zeros(8000)], axis=1)
    soundfile.write(tmp_path / "a.sph", sides, 8000, "ULAW", format="NIST")
    assert error(read_audio(tmp_path / "a.sph", 16000, channel=0), sweep(1)) < 0.01
    assert not read_audio(tmp_path / "a.sph", 16000, channel=1).any()
    with pytest.raises(AudioError, match="no channel 2"):
        read_audio(tmp_path / "a.sph", 16000, channel=2)


@pytest.mark.parametrize("endian", ["BIG", "LITTLE"])
def test_raw_audio_is_read_in_either_byte_order(tmp_path, endian):
    soundfile.write(tmp_path / "a.raw", sweep(1), 16000, "PCM_16", endian)
    assert error(read_audio(tmp_path / "a.raw", 16000), sweep(1)) < 1e-4


def test_a_rounded_duration_keeps_the_whole_file_but_a_segment_is_exact(tmp_path):
    soundfile.write(tmp_path / "a.wav", sweep(1.04), 16000)
    cases = {(1.0, None): 16640, (0.0, None): 16640, (0.5, None): 8000, (1.0, 0.0): 16000, (9.0, 1.0): 640}
    for (duration, offset), samples in cases.items():
        assert (
            len(read_utterance(Utterance("a", str(tmp_path / "a.wav"), "", duration, offset), 16000))
            == samples
        )


def test_bad_files_are_named_with_the_cause_and_nothing_else_is_printed(tmp_path, capfd):
    soundfile.write(tmp_path / "nan.wav", np.array([0, np.nan]), 16000, "FLOAT")
    soundfile.write(tmp_path / "cut.flac", sweep(3), 16000)
    (tmp_path / "cut.flac").write_bytes((tmp_path / "cut.flac").read_bytes()[:9000])
    (tmp_path / "empty.mp3").touch()
    (tmp_path / "dir.wav").mkdir()
    causes = {
        "nan.wav": "NaN",
        "cut.flac": "damaged",
        "empty.mp3": "empty",
        "no.wav": "No such",
        "dir.wav": "not a file",
    }
    for name in ("text.wav", "text.mp3", "text.m4a", "text.opus"):
        (tmp_path / name).write_text("<html>not found</html>" * 50)
        causes[name] = "not audio"
    for name, cause in causes.items():
        with pytest.raises(AudioError, match=f"{name}: .*{cause}"):
            read_audio(tmp_path / name, 16000)
        with pytest.raises(AudioError, match=f"{name}: .*{cause}"):
            probe(tmp_path / name, verify=True)
    assert capfd.readouterr() == ("", "")


def test_a_playlist_cannot_bring_in_another_file(tmp_path):
    soundfile.write(tmp_path / "other.wav", sweep(1), 16000)
    (tmp_path / "a.m4a").write_text("ffconcat version 1.0\nfile other.wav\n")
    with pytest.raises(AudioError):
        read_audio(tmp_path / "a.m4a", 16000)


def test_other_tools_opus_and_sphere_files_have_the_length_that_they_decode_to(shared):
    for name in ("mono_c0.opus", "stereo.sph", "stereo.wav"):
        path = shared / "formats/lhotse" / name
        assert len(read_audio(path, 16000)) / 16000 == pytest.approx(probe(path).duration, abs=0.001)


def test_audio_is_found_in_any_case_through_links_but_not_in_hidden_files(tmp_path):
    for name in ("in/b/2.MP3", "in/1.wav", "in/._1.wav", "in/1.txt", "out/3.flac"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "in/link").symlink_to(tmp_path / "out")
    (tmp_path / "in/loop").symlink_to(tmp_path / "in")
    assert [path.name for path in find_audio(tmp_path / "in")] == ["1.wav", "2.MP3", "3.flac"]
