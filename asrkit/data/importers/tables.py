"""Tables: CSV and TSV as spreadsheets, SpeechBrain and Common Voice write them, and Parquet."""

import csv
import hashlib
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice, tee
from pathlib import Path
from typing import Any

import pyarrow as pa

from asrkit.data.importers.manifests import speechbrain
from asrkit.data.importers.rows import Reader, Row, match_fields, plain_name, rename
from asrkit.data.media import INPUT_SUFFIXES
from asrkit.errors import UserError
from asrkit.files import cache_dir, replacing

_TITLE_LINES = 20  # How far down the header may be.
_CELL_LINES = 1000  # How far ahead a closing quote is sought.
_PICTURES = {b"\x89PNG": ".png", b"\xff\xd8\xff": ".jpg"}  # Embedded ones often have no name to tell them by.


def _header(path: Path, reader: Reader) -> tuple[int, str, list[str]]:
    """(its line number, the delimiter, the names): the first line that names an audio and a text column."""
    top = list(islice(reader.read_lines(path), _TITLE_LINES))
    for number, line in enumerate(top, 1):
        for delimiter in "\t,;|":
            names = [
                name.strip()
                for name in next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])
            ]
            fields = match_fields(tuple(names))
            if {"audio", "text"} <= fields.keys():
                for best, *_ in fields.values():
                    if list(map(plain_name, names)).count(plain_name(best)) > 1:
                        raise UserError(f"{path}:{number}: two columns are called '{best}'")
                return number, delimiter, names
    start = next((line.strip()[:80] for line in top if line.strip()), "")
    raise UserError(
        f"{path}: no header names an audio column (audio, path, file_name, wav) and a text column "
        f"(text, sentence, transcript). " + (f"The file starts: {start!r}" if start else "The file is empty.")
    )


def _quoted_row(lines: Iterable[str], delimiter: str) -> tuple[list[str], int]:
    """The next row by the rules of CSV, and how many lines it takes."""
    parser = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    cells = next(parser)
    for inner in (line for cell in cells for line in cell.split("\n")[1:]):
        if any(part.strip().lower().endswith(INPUT_SUFFIXES) for part in inner.split(delimiter)):
            raise csv.Error("the next rows fall inside it")
    return cells, parser.line_num


def _cells(
    path: Path, reader: Reader, skip: int, delimiter: str, quoted: bool
) -> Iterator[tuple[str, list[str]]]:
    lines: Iterator[str] = islice(reader.read_lines(path), skip, None)
    number = skip + 1
    while line := next(lines, ""):
        cells, taken = line.split(delimiter), 1
        if quoted and '"' in line:
            lines, ahead = tee(lines)
            try:
                cells, taken = _quoted_row(chain([line], islice(ahead, _CELL_LINES)), delimiter)
            except csv.Error as error:
                # Most programs write tabs and bars with no quoting, so there a stray quote is only text.
                if delimiter in ",;":
                    raise UserError(
                        f"{path}:{number}: a quoted cell is not closed properly ({error}). "
                        'Write a " inside a cell as "".'
                    ) from None
        yield f"{path}:{number}", cells
        number += taken
        deque(islice(lines, taken - 1), maxlen=0)


def csv_rows(path: Path, reader: Reader) -> Iterator[Row]:
    skip, delimiter, names = _header(path, reader)
    fields = match_fields(tuple(names))
    needed = 1 + max(names.index(fields[key][0]) for key in ("audio", "text"))
    width = max(n for n, name in enumerate(names, 1) if name)
    is_common_voice = "client_id" in names
    for origin, cells in _cells(path, reader, skip, delimiter, quoted=not is_common_voice):
        cells = [cell.strip() for cell in cells]
        if not any(cells) or [cell.lstrip("\ufeff") for cell in cells] == names:
            continue
        if len(cells) < needed or any(cells[width:]):
            raise UserError(
                f"{origin}: {len(cells)} cells, but the header has {width}. "
                f"A cell that holds {delimiter!r} needs quotes around it."
            )
        record = dict(zip(names, cells, strict=False))
        row = speechbrain(rename(record), record, path, reader)
        if row.get("offset") in (None, "") or row.get("end") not in (None, ""):
            row.pop("duration", None)  # In a spreadsheet it may be rounded, or in any unit.
        if delimiter == ";":
            row |= {k: str(row[k]).replace(",", ".") for k in ("offset", "end", "duration") if row.get(k)}
        yield origin, row


def parquet_rows(path: Path, reader: Reader) -> Iterator[Row]:
    import pyarrow.parquet

    reader.files.add(path)
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            columns = [names[0] for names in match_fields(tuple(file.schema_arrow.names)).values()]
            batches = file.iter_batches(64, columns=columns)
            for number, record in enumerate((r for batch in batches for r in batch.to_pylist()), 1):
                yield f"{path}:row {number}", _extracted(rename(record), reader)
    except pa.ArrowException as error:
        raise UserError(f"{path}: not readable as Parquet: {error}") from None


def _extracted(row: dict[str, Any], reader: Reader) -> dict[str, Any]:
    """Embedded audio is written out as it is, under its hash, so that a file is never stale."""
    audio = row.get("audio")
    data, name = (audio.get("bytes"), audio.get("path")) if isinstance(audio, dict) else (audio, None)
    if not isinstance(data, bytes):
        return row | {"audio": name or data}
    digest, name = hashlib.sha256(data).hexdigest()[:24], Path(name or "")
    suffix = next((suffix for start, suffix in _PICTURES.items() if data.startswith(start)), "")
    suffix = name.suffix.lower() if name.suffix.lower() in INPUT_SUFFIXES else suffix
    file = (reader.extract_to or cache_dir() / "extracted").absolute() / digest[:2] / (digest + suffix)
    if not file.exists():
        with replacing(file) as scratch:
            scratch.write_bytes(data)
    # The embedded audio is the utterance: any times refer to the recording that it was cut from.
    kept = {key: value for key, value in row.items() if key not in ("offset", "end", "duration")}
    return {"id": name.stem} | kept | {"audio": str(file)}
