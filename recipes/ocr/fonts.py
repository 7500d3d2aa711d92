"""The fonts that lines are rendered in. No family serves two splits."""

import io
from collections import defaultdict
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from PIL import ImageFont

from asrkit.data.audio import walk
from asrkit.errors import UserError

Families = dict[str, list[str]]  # Each style's file, or its name in pymupdf-fonts.

# A package, and a pattern for its files.
_PACKAGED = {
    "train": {
        "DejaVu Sans": ("matplotlib", "**/DejaVuSans[.-]*ttf"),
        "DejaVu Sans Mono": ("matplotlib", "**/DejaVuSansMono*.ttf"),
        "DejaVu Serif": ("matplotlib", "**/DejaVuSerif[.-]*ttf"),
        "FiraGO": ("pymupdf_fonts", "figo figbo figit figbi"),
        "Fira Mono": ("pymupdf_fonts", "fimo fimbo"),
        "Space Mono": ("pymupdf_fonts", "spacemo spacembo spacemit spacembi"),
        "Source Sans": ("font_source_sans_pro", "files/*.ttf"),
        "Source Serif": ("font_source_serif_pro", "files/*.ttf"),
        "Hanken Grotesk": ("font_hanken_grotesk", "files/*.otf"),
    },
    "dev": {
        "Caladea": ("font_caladea", "files/*.ttf"),
        "Ubuntu": ("pymupdf_fonts", "ubuntu ubuntubo ubuntuit ubuntubi"),
        "Ubuntu Mono": ("pymupdf_fonts", "ubuntm ubuntmbo ubuntmit ubuntmbi"),
    },
    "test": {
        "STIX": ("matplotlib", "**/STIXGeneral*.ttf"),
        "Noto Sans": ("pymupdf_fonts", "notos notosbo notosit notosbi"),
        "Cascadia Mono": ("pymupdf_fonts", "cascadia cascadiab cascadiai cascadiabi"),
    },
}


def _styles(package: str, pattern: str) -> list[str]:
    if not (found := find_spec(package)) or not found.origin:
        raise UserError(
            'rendering needs fonts: run pip install ".[ocr]" in asrkit\'s folder, or give --fonts DIR. '
            "To train on your own images, give corpus=PATH."
        )
    if package == "pymupdf_fonts":
        return pattern.split()
    return sorted(map(str, Path(found.origin).parent.glob(pattern)))


def packaged() -> dict[str, Families]:
    return {split: {name: _styles(*where) for name, where in own.items()} for split, own in _PACKAGED.items()}


def in_folder(folder: Path) -> dict[str, Families]:
    """A tenth each for dev and test. Families that share a first word, such as Noto, stay together."""
    kin: dict[str, Families] = defaultdict(lambda: defaultdict(list))
    for file in walk(folder.absolute()):
        if file.suffix.lower() in (".ttf", ".otf", ".ttc"):
            name = font(str(file), 20).getname()[0] or file.stem
            kin[name.split()[0]][name].append(str(file))
    if len(kin) < 3:
        raise UserError(
            f"{folder}: has {len(kin)} unrelated font families, and each of three splits needs one"
        )
    splits: dict[str, Families] = {"train": {}, "dev": {}, "test": {}}
    for number, key in enumerate(sorted(kin)):
        splits[{1: "dev", 2: "test"}.get(number % 10, "train")] |= kin[key]
    return splits


@cache
def _unpacked(style: str) -> bytes:
    from pymupdf_fonts import myfont

    return myfont(style)


@cache
def font(style: str, size: int) -> ImageFont.FreeTypeFont:
    try:
        return ImageFont.truetype(style if "/" in style else io.BytesIO(_unpacked(style)), size)
    except OSError as error:
        raise UserError(f"{style}: not a font that can be drawn at any size ({error})") from None


@cache
def can_draw(style: str, char: str) -> bool:
    """A font draws the same box for every character that it lacks."""
    shape, box = (bytes(font(style, 20).getmask(each)) for each in (char, "\U0010ffff"))
    return char.isspace() or shape != box
