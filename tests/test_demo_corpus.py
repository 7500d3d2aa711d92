import json
from collections import Counter
from itertools import combinations
from pathlib import Path

import numpy as np
import soundfile

import asrkit

DEMO = Path(asrkit.__file__).parent / "demo"
SPLITS = {
    name: [json.loads(line) for line in (DEMO / f"{name}.jsonl").read_text().splitlines()]
    for name in ("train", "dev", "test")
}


def test_the_corpus_is_at_most_4_mb():
    assert sum(path.stat().st_size for path in DEMO.iterdir()) <= 4_000_000


def test_splits_share_no_voice_sentence_or_audio():
    for first, second in combinations(SPLITS.values(), 2):
        for key in ("id", "speaker", "text", "audio"):
            assert not {line[key] for line in first} & {line[key] for line in second}


def test_every_word_is_frequent_in_training():
    counts = Counter(word for line in SPLITS["train"] for word in line["text"].split())
    assert min(counts[word] for lines in SPLITS.values() for x in lines for word in x["text"].split()) >= 30


def test_offsets_find_speech_with_silence_at_both_ends():
    for line in [line for lines in SPLITS.values() for line in lines[::9]]:
        start, frames = round(line["offset"] * 16000), round(line["duration"] * 16000)
        samples, rate = soundfile.read(DEMO / line["audio"], start=start, frames=frames)
        assert (rate, len(samples)) == (16000, frames)
        assert np.abs([samples[:320], samples[-320:]]).max() < 0.02 < 0.2 < np.abs(samples).max()
