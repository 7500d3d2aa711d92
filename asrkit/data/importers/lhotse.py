"""Lhotse manifests: cuts, or supervisions beside their recordings. Each supervision is an utterance."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from asrkit.data.importers.kaldi import converted_file
from asrkit.data.importers.rows import Reader, Row
from asrkit.errors import UserError

Records = Callable[[Path], Iterator[tuple[str, dict[str, Any]]]]


def recognises(record: dict[str, Any]) -> bool:
    is_supervision = {"recording_id", "start"} <= record.keys() and not {"audio", "wav"} & record.keys()
    return is_supervision or bool({"supervisions", "sources", "tracks"} & record.keys())


def rows(path: Path, records: Records, reader: Reader) -> Iterator[Row]:
    first = next(records(path))[1]
    recordings = {}
    if "sources" in first:
        path = _partner(path, "recordings", "supervisions")
    if "sources" in first or "recording_id" in first:
        recordings = {r.get("id"): r for _, r in records(_partner(path, "supervisions", "recordings"))}
    for origin, record in records(path):
        try:
            if "recording_id" in record:
                if record["recording_id"] not in recordings:
                    raise UserError(f"{origin}: the recording '{record['recording_id']}' is not listed")
                yield _row(origin, record, recordings[record["recording_id"]], 0.0)
                continue
            if "recording" not in record:
                raise UserError(
                    f"{origin}: a {record.get('type', 'cut')} without one recording cannot be read"
                )
            if not record["supervisions"]:
                reader.notes.append(f"{origin}: left out, as the cut has no supervision")
            for supervision in record["supervisions"]:
                yield _row(origin, supervision, record["recording"], record["start"])
        except (KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{origin}: not a Lhotse cut or supervision: missing or wrong {error}") from None


def _partner(path: Path, own: str, other: str) -> Path:
    partner = path.with_name(path.name.replace(own, other))
    if partner == path or not partner.exists():
        raise UserError(
            f"{path}: Lhotse {own} need their {other} beside them, "
            f"in a file of the same name with '{other}' in place of '{own}'"
        )
    return partner


def _row(origin: str, supervision: dict[str, Any], recording: dict[str, Any], cut_start: float) -> Row:
    if recording.get("transforms") and any(t["name"] != "Resample" for t in recording["transforms"]):
        raise UserError(f"{origin}: the recording is perturbed. Give the plain cuts; training augments them.")
    wanted = supervision.get("channel", 0)
    wanted = wanted if isinstance(wanted, list) else [wanted]
    source = next((s for s in recording["sources"] if set(wanted) <= set(s["channels"])), None)
    if source is None or len(wanted) not in (1, len(source["channels"])):
        raise UserError(f"{origin}: channels {wanted} are not one channel, or all, of one audio file")
    audio, channel = source["source"], None
    if source["type"] == "command":
        audio, channel = converted_file(audio, origin)
    elif source["type"] != "file":
        raise UserError(f"{origin}: audio of type '{source['type']}' cannot be read, only files")
    if len(wanted) < len(source["channels"]):
        channel = source["channels"].index(wanted[0])
    row = {name: supervision.get(name) for name in ("id", "text", "duration", "speaker", "language")}
    return origin, row | {
        "audio": audio,
        "channel": channel,
        "offset": round(cut_start + supervision["start"], 7),
    }
