import errno
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from miniatures import speak

from asrkit.data import cache as cache_module
from asrkit.data.audio import AudioError, read_utterance
from asrkit.data.cache import AudioCache
from asrkit.data.corpus import Utterance

ENTRY = 4 + 4 * 8000  # Bytes, for a clip of one word.


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ASRKIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cache_module, "KEEP_FREE", 0)
    return tmp_path / "cache/audio"


@pytest.fixture
def decodes(monkeypatch):
    """The files that the cache has had to decode."""
    calls, real = [], cache_module.open_audio
    monkeypatch.setattr(cache_module, "open_audio", lambda path: calls.append(path) or real(path))
    return calls


def clips(folder, count, suffix=".flac", rate=16000, **options):
    for n in range(count):
        speak(folder / f"{n}{suffix}", [n % 4], rate, **options)
    return [Utterance(str(n), str(folder / f"{n}{suffix}"), "") for n in range(count)]


def assert_exact(cache, utterances):
    for utterance in utterances:
        np.testing.assert_array_equal(
            cache.read(utterance), read_utterance(utterance, cache.rate), strict=True
        )


@pytest.mark.parametrize(
    ("suffix", "options"), [(".mp3", {}), (".wav", {}), (".opus", {"format": "OGG", "subtype": "OPUS"})]
)
def test_a_hit_returns_the_samples_of_a_miss_without_decoding(tmp_path, decodes, suffix, options):
    (whole,) = clips(tmp_path, 1, suffix, 48000, **options)
    parts = [whole, whole._replace(offset=0.1, duration=0.2), whole._replace(offset=0.2, duration=0.2)]
    for rate in (16000, 8000, 16000, 8000):
        assert_exact(AudioCache(rate, 1), parts)
    assert len(decodes) == 6


def test_plain_audio_at_the_right_rate_is_not_stored(tmp_path, folder):
    assert_exact(AudioCache(16000, 1), clips(tmp_path, 1, ".wav"))
    assert not folder.exists()


def test_a_changed_or_deleted_file_is_never_served_stale(tmp_path):
    cache, (clip,) = AudioCache(8000, 1), clips(tmp_path, 1, ".wav")
    path = Path(clip.audio)
    old, before = cache.read(clip), path.stat()
    time.sleep(0.02)
    speak(path, [3])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size and not np.array_equal(cache.read(clip), old)
    path.unlink()
    with pytest.raises(AudioError, match="0.wav"):
        cache.read(clip)


def test_a_corpus_larger_than_the_cache_keeps_its_hits_and_a_new_corpus_takes_over(tmp_path, folder, decodes):
    for name in ("old", "new"):
        cache, corpus = AudioCache(16000, 5.5 * ENTRY / 1e9), clips(tmp_path / name, 8)
        assert_exact(cache, corpus)
        decodes.clear()
        assert_exact(cache, corpus)
        assert len(decodes) == 3
        assert len(list(folder.glob("??/*"))) == 5


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-4], lambda data: b"", lambda data: data[:-4] + b"1234"]
)
def test_a_damaged_entry_is_decoded_again(tmp_path, folder, damage):
    cache, corpus = AudioCache(16000, 1), clips(tmp_path, 1)
    cache.read(corpus[0])
    (entry,) = folder.glob("??/*")
    entry.write_bytes(damage(entry.read_bytes()))
    assert_exact(cache, corpus)
    assert entry.stat().st_size == ENTRY


def test_a_full_disk_changes_no_result_and_leaves_no_scraps(tmp_path, folder, monkeypatch):
    def fail(path, data):
        path.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fail)
    assert_exact(AudioCache(16000, 1), clips(tmp_path, 2))
    assert [path.name for path in folder.rglob("*") if path.is_file()] == ["ledger"]


WRITER = """
import itertools, sys
from asrkit.data.cache import AudioCache, Utterance
for n in itertools.count():
    AudioCache(16000, float(sys.argv[2])).read(Utterance("", f"{sys.argv[1]}/{n % 12}.flac", ""))
    if n == 30:
        print(flush=True)
"""


def test_writers_killed_side_by_side_leave_a_sound_and_bounded_cache(tmp_path, folder):
    corpus, limit = clips(tmp_path, 12), 6.5 * ENTRY / 1e9
    command = [sys.executable, "-c", WRITER, tmp_path, str(limit)]
    writers = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(2)]
    started = [writer.stdout.readline() for writer in writers]
    for writer in writers:
        writer.kill()
        writer.communicate()
    assert all(started)
    assert 0 < len(list(folder.glob("??/*"))) <= 6
    assert_exact(AudioCache(16000, limit), corpus)
