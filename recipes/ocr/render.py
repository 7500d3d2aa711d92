"""A synthetic corpus of printed lines. Dev and test have text and fonts that training never sees."""

import hashlib
import json
import logging
import os
import re
import zlib
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from fonts import Families, can_draw, font
from PIL import Image, ImageDraw, ImageFilter

from asrkit.data.media import probe
from asrkit.errors import UserError
from asrkit.files import cache_dir, read_lines, write_text
from asrkit.text.normalize import Normalizer

log = logging.getLogger("asrkit.recipe")

HELD_OUT_LINES = {"dev": 400, "test": 1000}
_CHARACTERS = (15, 60)  # In a line.
_SHORT = 0.15  # The share of lines that are a word or two.
_SCRAMBLED = 0.5  # The share of training lines in which words are altered, so that letters must be read.
_BATCH = 250


def python_manual() -> list[str]:
    """The prose of the language reference, which comes with every Python."""
    blocks = (block for text in topics.values() for block in text.split("\n\n"))
    # Code, grammar, tables and headings do not both start with a capital and end with a full stop.
    prose = (block for block in blocks if re.fullmatch(r"\s*[A-Z].*\.", block, re.DOTALL))
    return [re.sub("[“”]", '"', block) for block in prose]


def split_text(paragraphs: Iterable[str], source: object) -> dict[str, list[str]]:
    """Each split's sentences. One that comes twice falls in the same split."""
    splits: dict[str, list[str]] = {"train": [], "dev": [], "test": []}
    joined = "\n".join(Normalizer("keep", "keep").many(paragraphs))
    for sentence in dict.fromkeys(filter(None, re.split(r"\n|(?<=[.!?]) |(?<=[。！？])", joined))):
        splits[{0: "dev", 1: "test"}.get(zlib.crc32(sentence.encode()) % 10, "train")].append(sentence)
    if not all(splits.values()):
        raise UserError(f"{source}: has too few sentences to hold some out for dev and test")
    return splits


def _line(text: str, rng: np.random.Generator) -> str:
    """A stretch of whole words, where the script has them."""
    start, size = int(rng.integers(len(text))), int(rng.integers(*_CHARACTERS))
    size = size // 6 if rng.random() < _SHORT else size
    words = (text[start : start + size + 10] + text[: max(0, start + size + 10 - len(text))]).split()
    return " ".join(words[1:-1] if len(words) > 2 else words)


def _scrambled(line: str, alphabet: list[str], rng: np.random.Generator) -> str:
    """Prose has too few capitals, digits and rare marks to learn them from."""

    def altered(word: str) -> str:
        letters = "".join(rng.choice(alphabet, rng.integers(1, 7)))
        groups = [str(rng.integers(10 ** rng.integers(1, 5))) for _ in range(rng.integers(1, 4))]
        number = "".join(rng.choice(list(".,.,:/-")) + group for group in groups)[1:]
        choices = [word.upper(), word.title(), "".join(rng.permutation(list(word))), letters, number]
        return choices[rng.integers(len(choices))]

    # With capitals alone, or without tall letters, a line has another shape.
    if (luck := rng.random()) < 0.08:
        return line.upper()
    if luck < 0.24:
        return " ".join(re.sub("[A-Zbdfhijklt]" if luck < 0.14 else "[!-`bdf-lpqty{-~]", "", line).split())
    return " ".join(altered(word) if rng.random() < 0.5 else word for word in line.split())


def draw(text: str, style: str, rng: np.random.Generator) -> Image.Image:
    """As a scanner or a screen might give it: of any size and contrast, a little blurred and noisy."""
    face = font(style, int(rng.choice([18, 21, 24, 28, 34])))
    left, top, right, bottom = map(int, face.getbbox(text))
    margin, paper = int(rng.integers(2, 10)), int(rng.integers(170, 256))
    image = Image.new("L", (right - left + 2 * margin, bottom - top + 2 * margin), paper)
    pen, shade, luck = ImageDraw.Draw(image), int(rng.integers(0, 70)), rng.random()
    pen.text((margin - left, margin - top), text, shade, face)
    if luck < 0.1:  # Scraps of the lines above and below.
        for baseline in (-1, image.height + 0.6 * face.size):
            pen.text((rng.integers(-30, 30), baseline), text[::-1], shade, face, "ls")
    elif luck < 0.15 and "_" not in text:
        rule = margin - top + face.getmetrics()[0] + rng.uniform(0.05, 0.2) * face.size
        pen.line([(0, rule), (image.width, rule)], shade, int(rng.integers(1, 3)))
    pixels = np.asarray(image.filter(ImageFilter.GaussianBlur(rng.uniform(0, face.size / 35))), np.float32)
    noise = rng.standard_normal(pixels.shape, np.float32) * rng.uniform(0, 8)
    return Image.fromarray((pixels + noise).clip(0, 255).astype(np.uint8))


def _render(folder: Path, text: str, families: Families, first: int, count: int) -> list[str]:
    """Manifest lines. The font family stands as the speaker, so that results are broken down by it."""
    split, rows = folder.name, []
    rng = np.random.default_rng([zlib.crc32(split.encode()), first])
    alphabet = sorted({*text, *map(chr, range(33, 127))} - {" "})
    for number in range(first, min(first + _BATCH, count)):
        for _ in range(1000):
            line, family = _line(text, rng), str(rng.choice(list(families)))
            line = _scrambled(line, alphabet, rng) if split == "train" and rng.random() < _SCRAMBLED else line
            style = str(rng.choice(families[family]))
            if line and all(can_draw(style, char) for char in line):
                draw(line, style, rng).save(file := folder / f"{number}.png", compress_level=1)
                with suppress(UserError):  # Large scraps may pass for lines of their own.
                    duration = round(probe(file).duration, 2)
                    break
        else:
            raise UserError(f"no {split} font can draw text such as {line!r}. Give others with --fonts DIR.")
        row = {"id": f"{split}-{number}", "image": f"{split}/{file.name}", "text": line, "speaker": family}
        rows.append(json.dumps(row | {"duration": duration}, ensure_ascii=False) + "\n")
    return rows


def render_corpus(fonts: dict[str, Families], text_file: Path | None, lines: int) -> Path:
    """The corpus's folder. It is rendered once for each choice of fonts, text and size."""
    texts = split_text(read_lines(text_file) if text_file else python_manual(), text_file)
    digest = hashlib.sha256(Path(__file__).read_bytes() + repr((fonts, texts, lines)).encode())
    home = cache_dir() / "corpora" / f"ocr-{digest.hexdigest()[:12]}"
    with ProcessPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        for split, count in {"train": lines, **{k: min(n, lines) for k, n in HELD_OUT_LINES.items()}}.items():
            if not (manifest := home / f"{split}.jsonl").exists():
                log.info(f"rendering {count:,} lines in {', '.join(fonts[split])} into {home / split}")
                (home / split).mkdir(parents=True, exist_ok=True)
                batch = partial(
                    _render, home / split, " ".join(texts[split]) + " ", fonts[split], count=count
                )
                write_text(
                    manifest,
                    "".join(row for rows in pool.map(batch, range(0, count, _BATCH)) for row in rows),
                )
    return home
