"""Reading a corpus in whichever layout it comes."""

import logging
import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from asrkit.data.audio import AUDIO_SUFFIXES, walk
from asrkit.data.corpus import Block, Corpus
from asrkit.data.importers import corpora, kaldi, manifests, tables
from asrkit.data.importers.rows import Reader, Row
from asrkit.errors import UserError, unknown

log = logging.getLogger(__name__)

Source = Callable[[Reader], Iterator[Block]]
_CORPORA = (corpora.an4, corpora.aishell, corpora.common_voice, corpora.timit, corpora.librispeech)
_ROLES = {"train": "train", "training": "train", "test": "test", "testing": "test", "eval": "test"}
_ROLES |= dict.fromkeys(("dev", "val", "valid", "validation"), "dev")
_LIST = re.compile(r".*\.(jsonl?|list|csv|tsv|parquet)(\.gz|\.xz)?", re.IGNORECASE)
_SINGLE = ""  # The name of the only list of a source that has no splits.
_NOTES_LOGGED = 5


def load_corpus(
    source: str | Path, encoding: str = "utf-8", split: str | None = None, phones: bool = False
) -> Corpus:
    """Read a manifest, table or corpus folder. Unreadable audio stays in, with duration 0 if unknown.

    `split` is "train", "dev", "test" or a name from `splits`; a source with one list ignores it.
    `phones` takes TIMIT's 39 phones in place of its words.
    """
    reader = Reader(encoding, phones=phones)
    corpus = read_corpus(source, split, reader)
    for note in reader.notes[:_NOTES_LOGGED]:
        log.warning("%s", note)
    if len(reader.notes) > _NOTES_LOGGED:
        log.warning("... and %d more, which `asrkit prepare` lists", len(reader.notes) - _NOTES_LOGGED)
    return corpus


def splits(source: str | Path) -> list[str]:
    """The names of a source's splits; empty if it is a single list."""
    return [name for name in _discover(_existing(source)) if name != _SINGLE]


def split_role(name: str) -> str | None:
    """ "train", "dev" or "test" for names such as train-clean-100, validation or cuts_test; else None."""
    return next((_ROLES[word] for word in re.findall("[a-z]+", name.lower()) if word in _ROLES), None)


def read_corpus(source: str | Path, split: str | None, reader: Reader) -> Corpus:
    """`load_corpus`, with every note left in the reader."""
    found = _discover(_existing(source))
    names = _choose(source, list(found), split)
    corpus = reader.corpus(block for name in names for block in found[name](reader))
    if not len(corpus):
        cause = f" ({reader.notes[0]})" if reader.notes else ""
        raise UserError(f"{source}: holds no utterance with both audio and a transcript{cause}")
    return corpus


def _existing(source: str | Path) -> Path:
    path = Path(source).expanduser()
    if not os.fspath(source) or not path.exists():
        raise UserError(f"{source}: no such file or folder")
    if not path.is_dir() and not path.is_file():
        raise UserError(f"{source}: a corpus must be a file or a folder, not a pipe or a device")
    return path


def _choose(source: str | Path, names: list[str], split: str | None) -> list[str]:
    if names == [_SINGLE] or (split is None and len(names) == 1):
        return names
    if split is None:
        raise UserError(f"{source}: has several splits. Choose one with --split: {', '.join(names)}.")
    if split in names:
        return [split]
    chosen = [name for name in names if split_role(name) == _ROLES.get(split, split)]
    if not chosen:
        raise UserError(f"{source}: {unknown('split', split, names)}")
    if chosen != [split]:
        log.info("%s: '%s' stands for %s", source, split, ", ".join(chosen))
    return chosen


def _of_rows(rows: Callable[[Reader], Iterator[Row]], folder: Path | None = None) -> Source:
    return lambda reader: reader.blocks(rows(reader), folder)


def _discover(path: Path) -> dict[str, Source]:
    if path.is_file():
        if path.name in ("wav.scp", "text", "segments") and path.with_name("wav.scp").exists():
            return _discover(path.parent)
        return {_SINGLE: partial(_read_file, path)}
    if (path / "wav.scp").exists():
        return {_SINGLE: _of_rows(partial(kaldi.rows, path), path)}
    for corpus in _CORPORA:
        if found := corpus(path):
            single = corpus is corpora.librispeech and list(found) == [path.name]
            return {_SINGLE if single else name: _of_rows(rows) for name, rows in found.items()}
    return _discover_folder(path)


def _discover_folder(path: Path) -> dict[str, Source]:
    """A folder in no corpus's own layout: its lists, its splits' folders, or audio with .txt files."""
    children = sorted(child for child in path.iterdir() if not child.name.startswith((".", "__MACOSX")))
    lists = [child for child in children if _LIST.fullmatch(child.name) and child.is_file()]
    folders = [child for child in children if child.is_dir()]
    if metadata := [file for file in lists if file.name.lower().startswith("metadata.")]:
        return _split_by_folder(metadata[0], [folder for folder in folders if split_role(folder.name)])
    transcribed = _has_sidecars(path)
    if not transcribed and (found := _discover_lists(lists)):
        return found
    inner = {}
    for folder in folders:
        # A wrapper such as data/ or an unpacked archive's top folder may hold the splits.
        if split_role(folder.name) or not transcribed or any(map(split_role, os.listdir(folder))):  # noqa: PTH208
            try:
                inner[folder] = _discover(folder)
            except _NoCorpus:
                continue
    named = {
        folder.name if name == _SINGLE else name if len(inner) == 1 else f"{folder.name}/{name}": source
        for folder, found in inner.items()
        for name, source in found.items()
    }
    if any(map(split_role, named)) or (len(named) > 1 and not transcribed):
        return named
    if transcribed:
        return {_SINGLE: _of_rows(partial(corpora.sidecar_rows, path))}
    if named:
        return {_SINGLE: named.popitem()[1]}
    raise _NoCorpus(
        f"{path}: no corpus found. Expected a manifest, CSV, TSV or Parquet file, a Kaldi folder (wav.scp and "
        "text), audio files with a .txt beside each, or AN4, AISHELL-1, Common Voice, LibriSpeech or TIMIT."
    )


class _NoCorpus(UserError):
    pass


def _has_sidecars(folder: Path) -> bool:
    audio = (file for file in walk(folder) if file.name.lower().endswith(AUDIO_SUFFIXES))
    for file in audio:
        if any(
            Path(f"{stem}.{txt}").exists() for stem in (file.with_suffix(""), file) for txt in ("txt", "TXT")
        ):
            # TIMIT's .txt files start with sample numbers; its own importer reads the .wrd files.
            return not any(file.with_suffix(suffix).exists() for suffix in (".phn", ".PHN"))
    return False


def _discover_lists(files: list[Path]) -> dict[str, Source]:
    """Each list is a split, named by its file; numbered shards are one list."""
    if any("cuts" in file.name for file in files):
        files = [file for file in files if not re.search("recordings|supervisions", file.name)]
    if any("supervisions" in file.name for file in files):
        files = [file for file in files if "recordings" not in file.name]
    groups: dict[str, list[Path]] = {}
    for file in files:
        if file.name not in ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"):
            name = file.name[: file.name.lower().rfind("." + _LIST.findall(file.name)[0][0].lower())]
            name = re.sub(r"(-\d+-of-\d+.*|^\d{4,})$", "", name) or "data"
            is_shard = file.suffix == ".parquet" or "-of-" in file.name
            groups.setdefault(file.name if name in groups and not is_shard else name, []).append(file)
    single = len(groups) == 1 and not any("-of-" in file.name for file in files)
    return {_SINGLE if single else name: partial(_read_files, group) for name, group in groups.items()}


def _split_by_folder(metadata: Path, folders: list[Path]) -> dict[str, Source]:
    """One Hugging Face metadata file may list the audio of several splits' folders."""

    def read(folder: Path, reader: Reader) -> Iterator[Block]:
        corpus = Corpus(_read_file(metadata, reader))
        if inside := [u for u in corpus if u.audio.startswith(f"{metadata.parent.resolve()}/{folder.name}/")]:
            yield Block.of(inside)

    if len(folders) < 2:
        return {_SINGLE: partial(_read_file, metadata)}
    return {folder.name: partial(read, folder) for folder in folders}


def _read_files(files: list[Path], reader: Reader) -> Iterator[Block]:
    return (block for file in files for block in _read_file(file, reader))


def _read_file(path: Path, reader: Reader) -> Iterator[Block]:
    suffix = path.suffix.lower()
    if suffix in AUDIO_SUFFIXES or suffix in (".xlsx", ".xls", ".ods", ".zip", ".tar", ".tgz", ".arrow"):
        raise UserError(f"{path}: a {suffix} file is not a corpus. Give a manifest, a CSV file or a folder.")
    if suffix == ".parquet":
        return reader.blocks(tables.parquet_rows(path, reader), path.parent)
    if path.stem in corpora.common_voice(path.parent) and suffix == ".tsv":
        return reader.blocks(corpora.common_voice_rows(path, reader))
    start = next(reader.lines(path), ("", "{"))[1]
    if start.startswith("{") or ".json" in path.name.lower() or start == "[":
        return manifests.read_json(path, reader)
    return reader.blocks(tables.csv_rows(path, reader), path.parent)
