"""Synthesise the built-in demo corpus. Needs espeak-ng, and ffmpeg with libopus."""

import argparse
import io
import json
import random
import subprocess
from pathlib import Path

import numpy as np
import soundfile
import soxr

RATE = 16000
BITRATE = "16k"
UTTERANCES_PER_FILE = 100
SECONDS = (1.5, 3.0)

WORDS = {
    "verb": "open bring find paint move wash carry show",
    "quality": "red green blue yellow purple small heavy",
    "thing": "window table basket garden piano camera bottle jacket",
    "manner": "today again slowly outside now",
    "digit": "zero one two three four five six seven",
}
PATTERNS = [
    "verb the quality thing manner",
    "please verb the quality thing",
    "manner verb thing number digit",
    "verb quality thing digit digit",
    "verb thing digit manner please",
    "verb the thing from room digit",
]

ACCENTS = ["en-us", "en-gb", "en-gb-x-rp", "en-us-nyc"]
# The number of sentences in each split, and its espeak-ng voice variants. No variant is in two splits.
SPLITS = {
    "train": (
        660,
        "m1 m2 m4 m7 m8 f1 f3 f5 Andy Annie Denis Diogo Gene Lee Mario Michael Mike antonio "
        "aunty belinda boris grandma iven linda norbert pablo quincy rob steph victor",
    ),
    "dev": (60, "m6 f4 john max"),
    "test": (100, "m3 f2 ed grandpa paul robert"),
}


def new_sentence(rng: random.Random, used: set[str]) -> str:
    while True:
        slots = rng.choice(PATTERNS).split()
        sentence = " ".join(rng.choice(WORDS.get(slot, slot).split()) for slot in slots)
        if sentence not in used:
            used.add(sentence)
            return sentence


def speak(text: str, voice: str, rng: random.Random) -> np.ndarray:
    """The sentence at a random pitch, speed and level, with a little silence at each end."""
    pitch, speed = rng.randint(35, 65), rng.randint(135, 170)
    command = ["espeak-ng", "-v", voice, "-p", str(pitch), "-s", str(speed), "-a", "60", "--stdout", text]
    samples, rate = soundfile.read(
        io.BytesIO(subprocess.run(command, check=True, capture_output=True).stdout)
    )
    samples = soxr.resample(samples, rate, RATE)
    samples /= np.abs(samples).max()
    loud = np.flatnonzero(np.abs(samples) > 0.01)
    samples = samples[loud[0] : loud[-1] + 1] * rng.uniform(0.4, 0.8)
    samples = np.pad(samples, [round(RATE * rng.uniform(0.08, 0.16)) for _ in range(2)])
    # Whole hundredths of a second, so that the manifest's offsets are exact.
    return np.pad(samples, (0, -len(samples) % (RATE // 100)))


def write_opus(path: Path, samples: np.ndarray) -> None:
    source = ["-f", "f32le", "-ar", str(RATE), "-ac", "1", "-i", "-"]
    target = ["-c:a", "libopus", "-b:a", BITRATE, "-bitexact", str(path)]
    command = ["ffmpeg", "-y", "-loglevel", "error", *source, *target]
    subprocess.run(command, input=samples.astype("<f4").tobytes(), check=True)


def make_split(folder: Path, split: str, rng: random.Random, used: set[str]) -> None:
    count, names = SPLITS[split]
    variants = names.split()
    lines = []
    for first in range(0, count, UTTERANCES_PER_FILE):
        audio = f"{split}-{first // UTTERANCES_PER_FILE}.opus"
        clips: list[np.ndarray] = []
        for number in range(first, min(first + UTTERANCES_PER_FILE, count)):
            variant = variants[number % len(variants)]
            clip = np.empty(0)
            while not SECONDS[0] <= len(clip) / RATE <= SECONDS[1]:
                text = new_sentence(rng, used)
                clip = speak(text, f"{rng.choice(ACCENTS)}+{variant}", rng)
            lines.append(
                {
                    "id": f"{split}-{number:03d}",
                    "audio": audio,
                    "text": text,
                    "duration": len(clip) / RATE,
                    "offset": sum(map(len, clips)) / RATE,
                    "speaker": f"espeak-{variant}",
                }
            )
            clips.append(clip)
        write_opus(folder / audio, np.concatenate(clips))
    (folder / f"{split}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    minutes = sum(line["duration"] for line in lines) / 60
    print(f"{split}: {count} sentences, {len(variants)} voices, {minutes:.1f} min")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path(__file__).parents[1] / "asrkit" / "demo")
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    rng = random.Random(0)
    used: set[str] = set()
    for split in SPLITS:
        make_split(folder, split, rng, used)


if __name__ == "__main__":
    main()
