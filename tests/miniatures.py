"""Tiny synthetic corpora in the layouts of real ones, where each word is a tone.

Each function fills a folder and returns {split: {id: text}}, as the importer should read it.
`size` is the number of utterances a speaker; training has three speakers, dev and test one each.
"""

import itertools
import zlib

import numpy as np
import soundfile

WORDS = ["one", "two", "red", "blue"]
HANZI = ["你", "好", "世", "界"]
TIMIT_PHONES = [["w", "ax", "n"], ["tcl", "t", "ux"], ["r", "eh", "dx"], ["q", "b", "el"]]
FOLDED_PHONES = ["w ah n", "sil t uw", "r eh dx", "b l"]
SPLITS = ["train", "train", "train", "dev", "test"]


def tones(words, rate=16000, seed=0):
    """Word indices -> float32 [samples]: 0.3 s of its own pitch a word, between pauses, over faint noise."""
    time, pause = np.arange(round(0.3 * rate)) / rate, np.zeros(round(0.1 * rate))
    notes = [0.3 * np.hanning(len(time)) ** 0.2 * np.sin(2 * np.pi * 400 * (w + 1) * time) for w in words]
    signal = np.concatenate([pause, *(part for note in notes for part in (note, pause))])
    return (signal + np.random.default_rng(seed).normal(0, 0.002, len(signal))).astype(np.float32)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8") as file:
        file.write(content)


def speak(path, words, rate=16000, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(
        path, tones(words, rate, zlib.crc32(f"{path.parent.name}/{path.name}".encode())), rate, **options
    )


def _script(speakers, size):
    """(split, speaker, number, word indices), with different sentences while they last."""
    sentences = [s for length in (2, 3) for s in itertools.product(range(len(WORDS)), repeat=length)]
    order = itertools.cycle(np.random.default_rng(0).permutation(len(sentences)))
    for split, speaker in zip(SPLITS, speakers, strict=True):
        for number in range(size):
            yield split, speaker, number, sentences[next(order)]


def _text(words, names=WORDS):
    return " ".join(names[word] for word in words)


def librispeech(root, size=4, subsets=("train-clean-100", "dev-clean", "test-clean")):
    """`subsets` names the train, dev and test folders."""
    expected = {"train": {}, "dev": {}, "test": {}}
    folders = dict(zip(expected, subsets, strict=True))
    for split, speaker, number, words in _script([19, 26, 27, 84, 61], size):
        chapter, key = root / folders[split] / f"{speaker}/198", f"{speaker}-198-{number:04}"
        speak(chapter / f"{key}.flac", words)
        expected[split][key] = _text(words).upper()
        write(chapter / f"{speaker}-198.trans.txt", f"{key} {expected[split][key]}\n")
    write(root / "SPEAKERS.TXT", "; A synthetic miniature.\n")
    return expected


def aishell(root, size=4):
    """`root` is the folder that the archive calls data_aishell."""
    expected = {"train": {}, "dev": {}, "test": {}}
    for split, speaker, number, words in _script(["S0002", "S0003", "S0004", "S0724", "S0764"], size):
        key = f"BAC009{speaker}W{number + 121:04}"
        speak(root / "wav" / split / speaker / f"{key}.wav", words)
        write(root / "transcript/aishell_transcript_v0.8.txt", f"{key} {_text(words, HANZI)}\n")
        expected[split][key] = _text(words, HANZI).replace(" ", "")
    return expected


def commonvoice(root, size=4):
    """`root` is one language's folder. As in a release, validated.tsv holds all three splits."""
    expected = {"train": {}, "dev": {}, "test": {}}
    for name in (*expected, "validated"):
        write(
            root / f"{name}.tsv",
            "client_id\tpath\tsentence\tup_votes\tdown_votes\tage\tgender\tlocale\tsegment\n",
        )
    write(root / "clip_durations.tsv", "clip\tduration[ms]\n")
    for index, (split, speaker, number, words) in enumerate(_script(["a1", "b2", "c3", "d4", "e5"], size)):
        key = f"common_voice_en_{1000 + index}"
        speak(root / "clips" / f"{key}.mp3", words, 32000)
        expected[split][key] = text = '"' * (number == 1) + _text(words).capitalize() + "."
        for name in (split, "validated"):
            write(root / f"{name}.tsv", f"{speaker}\t{key}.mp3\t{text}\t2\t0\t\t\ten\t\n")
        write(root / "clip_durations.tsv", f"{key}.mp3\t{400 * len(words) + 136}\n")
    return expected


def timit(root, size=4, phones=False):
    """`phones` chooses what is returned: the folded phones, or the words."""
    expected = {"train": {}, "dev": {}, "test": {}}
    for split, speaker, number, words in _script(["FCJF0", "MCPM0", "MDAC0", "FAKS0", "MDAB0"], size):
        folder = root / ("TRAIN" if split == "train" else "TEST") / "DR1" / speaker
        for sentence in [f"SX{number + 10}", "SA1"][: 2 if number == 0 else 1]:
            speak(folder / f"{sentence}.WAV", words, format="NIST", subtype="PCM_16")
            labels = {
                "WRD": _text(words).split(),
                "PHN": ["h#", *(phone for word in words for phone in TIMIT_PHONES[word]), "h#"],
                "TXT": [_text(words).capitalize() + "."],
            }
            for suffix, units in labels.items():
                lines = (f"{n * 1000} {n * 1000 + 1000} {unit}\n" for n, unit in enumerate(units))
                write(folder / f"{sentence}.{suffix}", "".join(lines))
        text = f"sil {_text(words, FOLDED_PHONES)} sil" if phones else _text(words)
        expected[split][f"{speaker.lower()}_sx{number + 10}"] = text
    return expected


def an4(root, size=4, suffix=".sph"):
    """AN4 has no dev set, so the dev speaker trains. `suffix` is .sph, .wav, .flac or .raw."""
    expected = {"train": {}, "test": {}}
    options = {".sph": {"format": "NIST"}, ".raw": {"endian": "BIG"}}.get(suffix, {})
    for split, speaker, number, words in _script(["fash", "fbbh", "mblb", "mwhw", "fcaw"], size):
        split, key, text = (
            split.replace("dev", "train"),
            f"an{number + 100}-{speaker}-b",
            _text(words).upper(),
        )
        place = f"{'an4_clstk' if split == 'train' else 'an4test_clstk'}/{speaker}/{key}"
        speak(root / "wav" / f"{place}{suffix}", words, subtype="PCM_16", **options)
        write(root / f"etc/an4_{split}.fileids", f"{place}\n")
        marked = f"<s> {text} </s>" if split == "train" else text
        write(root / f"etc/an4_{split}.transcription", f"{marked} ({key})\n")
        expected[split][key] = text
    return expected
