"""Transcripts as text, JSON lines, subtitles and CTM."""

import html
import json
from collections.abc import Iterator
from dataclasses import asdict

from asrkit.infer.recognizer import Transcript
from asrkit.search.result import Word
from asrkit.text.scripts import join_han

# A subtitle ends at a pause, or when it would be too long to read.
_PAUSE, _CUE_SECONDS, _CUE_CHARACTERS = 0.8, 6.0, 42


def record(name: str, transcript: Transcript) -> dict[str, object]:
    words = [
        {key: round(value, 4) if isinstance(value, float) else value for key, value in asdict(word).items()}
        for word in transcript.words
    ]
    nbest = [{"text": entry.text, "score": entry.score, "scores": entry.scores} for entry in transcript.nbest]
    return {"id": name, "text": transcript.text, "words": words, "nbest": nbest}


def _cues(words: list[Word]) -> Iterator[list[Word]]:
    cue: list[Word] = []
    for word in words:
        characters = sum(len(earlier.word) + 1 for earlier in cue) + len(word.word)
        if cue and (
            word.start - cue[-1].end > _PAUSE
            or word.end - cue[0].start > _CUE_SECONDS
            or characters > _CUE_CHARACTERS
        ):
            yield cue
            cue = []
        cue.append(word)
    if cue:
        yield cue


def _clock(seconds: float, point: str) -> str:
    whole, thousandths = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{thousandths:03}"


def _subtitles(words: list[Word], vtt: bool) -> Iterator[str]:
    if vtt:
        yield from ("WEBVTT", "")
    point = "." if vtt else ","
    for number, cue in enumerate(_cues(words), 1):
        text = join_han(" ".join(word.word for word in cue))
        yield str(number)
        yield f"{_clock(cue[0].start, point)} --> {_clock(cue[-1].end, point)}"
        yield html.escape(text, quote=False) if vtt else text
        yield ""


def render(form: str, name: str, transcript: Transcript) -> list[str]:
    """The lines of one input's transcript."""
    if form == "text":
        return [transcript.text]
    if form == "jsonl":
        return [json.dumps(record(name, transcript), ensure_ascii=False)]
    if form == "ctm":
        field = "_".join(name.split())
        return [
            f"{field} 1 {word.start:.2f} {word.end - word.start:.2f} {word.word} {word.confidence:.2f}"
            for word in transcript.words
        ]
    return list(_subtitles(transcript.words, vtt=form == "vtt"))
