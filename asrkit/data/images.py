"""Pictures of one line of text, as columns of ink."""

from typing import IO, Any

import numpy as np
from PIL import Image, ImageOps

from asrkit.data.audio import AudioError

MOST_PIXELS = 30_000_000
_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP", "GIF", "PPM")  # Pillow would hand EPS to Ghostscript.
_MARGIN = 0.25  # Of the height, left and right, so that the first and last letters have frames to spare.
_LEAST_HEIGHT = 8  # Pixels. A dash alone is not blown up into a bar.
_MARKS_IN_A_LINE = 8  # Fewer may be accents, or the strokes of one character.


def open_image(file: IO[bytes]) -> Image.Image:
    try:
        image = Image.open(file, formats=_FORMATS)
        if image.width * image.height <= MOST_PIXELS:
            return ImageOps.exif_transpose(image)
    except Image.DecompressionBombError:
        pass
    except (OSError, SyntaxError, ValueError):
        raise AudioError("not an image, or damaged") from None
    raise AudioError(f"it has over {MOST_PIXELS:,} pixels, too many for one line of text")


def _brightness(picture: Any) -> np.ndarray:
    """An image, or an array [height, width] or [height, width, colours] -> float32 [height, width]."""
    if isinstance(picture, Image.Image):
        plain = len(picture.getbands()) == 1 and picture.mode != "P"
        picture = picture.convert("RGBA" if picture.has_transparency_data else "F" if plain else "L")
    pixels = np.asarray(picture, np.float32)
    if pixels.ndim not in (2, 3) or pixels.shape[2:] > (4,) or not pixels.size:
        raise AudioError(f"an image is [height, width] or [height, width, colours], not {pixels.shape}")
    if not np.isfinite(pixels).all():
        raise AudioError("the image has pixels that are NaN or infinite")
    if pixels.ndim == 2:
        return pixels
    if pixels.shape[2] % 2:
        return pixels.mean(2)
    grey, cover = pixels[..., :-1].mean(2), pixels[..., -1]
    opaque = max(cover.max(), 1e-6)
    # What shows through is white, unless all that is drawn is light itself.
    behind = 0 if grey.min(where=cover > 0, initial=opaque) > opaque / 2 else opaque
    return behind + (grey - behind) * cover / opaque


def _runs(mask: np.ndarray) -> np.ndarray:
    """The start and stop of each stretch that is true, [stretches, 2]."""
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)


def find_ink(picture: Any) -> np.ndarray:
    """The box around the writing, [height, width], from 0 for paper to 1 for ink, whichever is darker."""
    pixels = _brightness(picture)
    ink = pixels - np.median(pixels[::2, ::3])
    ink = (ink if ink.mean() > 0 else -ink).clip(min=0)
    if not ink.any():
        return ink[:, :0]
    ink /= ink.max()
    # Faint writing sets the scale, not one dark speck.
    ink = (ink / np.quantile(ink[ink > 0.3], 0.9)).clip(max=1)
    written = ink > 0.5
    bands, marks = _runs(written.any(1)), _runs(written.any(0))
    tallest = max(np.diff(bands).max(), _LEAST_HEIGHT)
    lines = [
        len(_runs(written[top:bottom].any(0))) >= _MARKS_IN_A_LINE
        for top, bottom in bands
        if bottom - top > 0.6 * tallest
    ]
    if sum(lines) > 1:
        raise AudioError(f"it shows {sum(lines)} lines of text. Cut it into one image for each line.")
    top, bottom = bands[0, 0], bands[-1, 1]
    spare = max(_LEAST_HEIGHT - (bottom - top), 2) // 2
    return np.pad(ink, ((spare, spare), (1, 1)))[top : bottom + 2 * spare, marks[0, 0] : marks[-1, 1] + 2]


def aspect(ink: np.ndarray) -> float:
    """The line's width in heights, margins included."""
    return ink.shape[1] / len(ink) + 2 * _MARGIN


def columns(ink: np.ndarray, height: int) -> np.ndarray:
    """Scaled to `height`, from left to right: float32 [columns, height]."""
    margin = round(_MARGIN * height)
    width = max(round(aspect(ink) * height) - 2 * margin, 0)
    line = np.zeros((width + 2 * margin, height), np.float32)
    if width:
        scaled = Image.fromarray(ink).resize((width, height), Image.Resampling.BILINEAR)
        line[margin:-margin] = np.asarray(scaled).T
    return line
