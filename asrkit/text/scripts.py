"""Scripts that are written without spaces between words."""

import re

# Bodies of regular-expression classes. Japanese kana and the iteration marks count with Chinese characters.
HAN = "\u3005-\u3007\u3041-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U000323af"
# With Thai, Lao, Myanmar and Khmer.
UNSPACED = HAN + "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"
SENTENCE_END = re.compile(r"[.?!。？！][\"'”’)]*$")  # Of a word.

_BETWEEN_HAN = re.compile(f" (?<=[{HAN}] )(?=[{HAN}])")
_BESIDE_UNSPACED = re.compile(f" (?:(?<=[{UNSPACED}] )|(?=[{UNSPACED}]))")
_UNSPACED = re.compile(f"[{UNSPACED}]")
_MIXED_UNIT = re.compile(rf"[{UNSPACED}]|[^\s{UNSPACED}]+")


def join_han(text: str) -> str:
    """Drop spaces between Chinese characters: writers place them differently, and nobody speaks them."""
    return text if text.isascii() else _BETWEEN_HAN.sub("", text)


def count_unspaced(text: str) -> int:
    return 0 if text.isascii() else len(_UNSPACED.findall(text))


def characters(text: str) -> str:
    """The units of CER. A space is one only between two words of scripts that need it."""
    text = " ".join(text.split())
    return text if text.isascii() else _BESIDE_UNSPACED.sub("", text)


def mixed_units(text: str) -> list[str]:
    """Each character of an unspaced script, and each word of any other."""
    return text.split() if text.isascii() else _MIXED_UNIT.findall(text)
