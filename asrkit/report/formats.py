"""Transcripts and alignments as text, JSON lines, subtitles, CTM and Praat's TextGrid."""

import html
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict

from asrkit.infer.recognizer import Transcript
from asrkit.search.alignment import Alignment
from asrkit.search.result import Word
from asrkit.text.scripts import HAN, SENTENCE_END

# A subtitle ends at a pause, or when it would be too long to read.
_PAUSE, _CUE_SECONDS, _CUE_CHARACTERS = 0.8, 6.0, 42
_SPACE_IN_HAN = re.compile(f"(?<=[{HAN}\u3001-\u303f\uff01-\uff1f]) (?=[{HAN}])")


def record(name: str, result: Transcript | Alignment) -> dict[str, object]:
    words = [
        {key: round(value, 4) if isinstance(value, float) else value for key, value in asdict(word).items()}
        for word in result.words
    ]
    line = {"id": name, "text": result.text, "words": words}
    if isinstance(result, Alignment):
        return line | {"misfit": round(result.misfit, 4), "skipped": result.skipped}
    return line | {"nbest": [{"text": n.text, "score": n.score, "scores": n.scores} for n in result.nbest]}


def _cues(words: Sequence[Word]) -> Iterator[list[Word]]:
    cue: list[Word] = []
    for word in words:
        characters = sum(len(earlier.word) + 1 for earlier in cue) + len(word.word)
        # A word with no length, such as a dash, stays with the one before it.
        if (cue and word.end > word.start) and (
            word.start - cue[-1].end > _PAUSE
            or word.end - cue[0].start > _CUE_SECONDS
            or characters > _CUE_CHARACTERS
            or (characters > _CUE_CHARACTERS / 2 and SENTENCE_END.search(cue[-1].word))
        ):
            yield cue
            cue = []
        cue.append(word)
    if cue:
        yield cue


def _clock(seconds: float, point: str) -> str:
    whole, thousandths = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{thousandths:03}"


def _subtitles(words: Sequence[Word], vtt: bool) -> Iterator[str]:
    if vtt:
        yield from ("WEBVTT", "")
    point = "." if vtt else ","
    for number, cue in enumerate(_cues(words), 1):
        text = _SPACE_IN_HAN.sub("", " ".join(word.word for word in cue))
        yield str(number)
        yield f"{_clock(cue[0].start, point)} --> {_clock(cue[-1].end, point)}"
        yield html.escape(text, quote=False) if vtt else text.replace("-->", "->")
        yield ""


def _tier(name: str, spans: list[tuple[float, float, str]], duration: float) -> Iterator[str]:
    """Praat wants intervals that tile the recording, each of some length."""
    tiles, at = [], 0.0
    for start, end, text in [*(span for span in spans if span[1] > span[0]), (duration, duration, "")]:
        tiles += [tile for tile in ((at, start, ""), (start, end, text)) if tile[1] > tile[0]]
        at = end
    yield from ('class = "IntervalTier"', f'name = "{name}"', "xmin = 0", f"xmax = {duration}")
    yield f"intervals: size = {len(tiles)}"
    for number, (start, end, text) in enumerate(tiles, 1):
        quoted = text.replace('"', '""')
        yield from (f"intervals [{number}]:", f"    xmin = {start}", f"    xmax = {end}")
        yield f'    text = "{quoted}"'


def _textgrid(alignment: Alignment) -> Iterator[str]:
    duration, words = round(alignment.duration, 6), alignment.words
    tiers = {
        "words": [(word.start, word.end, word.word) for word in words],
        "doubts": sorted(
            [(word.start, word.end, "doubtful") for word in words if word.doubtful]
            + [(start, end, "skipped") for start, end in alignment.skipped]
        ),
    }
    yield from ('File type = "ooTextFile"', 'Object class = "TextGrid"', "", "xmin = 0", f"xmax = {duration}")
    yield from ("tiers? <exists>", f"size = {len(tiers)}", "item []:")
    for number, (name, spans) in enumerate(tiers.items(), 1):
        yield f"    item [{number}]:"
        yield from (f"        {line}" for line in _tier(name, spans, duration))


def render(form: str, name: str, result: Transcript | Alignment) -> Iterator[str]:
    """The lines for one input."""
    if form == "text":
        yield result.text
    elif form == "jsonl":
        yield json.dumps(record(name, result), ensure_ascii=False)
    elif form == "ctm":
        field = "_".join(name.split())
        for word in result.words:
            start, end = round(word.start, 2), round(word.end, 2)
            yield f"{field} 1 {start:.2f} {end - start:.2f} {word.word} {word.confidence:.2f}"
    elif isinstance(result, Alignment):
        said = [word for word in result.words if word.end > word.start or not word.doubtful]
        yield from _textgrid(result) if form == "textgrid" else _subtitles(said, vtt=form == "vtt")
    else:
        yield from _subtitles(result.words, vtt=form == "vtt")
