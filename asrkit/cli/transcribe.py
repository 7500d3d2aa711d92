"""asrkit transcribe"""

import argparse
import logging
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from asrkit.cli.decoding import EPILOG, split_arguments
from asrkit.errors import UserError

if TYPE_CHECKING:
    import numpy as np

log = logging.getLogger(__name__)

_FILES_AT_ONCE = 256  # Results are printed after each such group.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = EPILOG
    parser.add_argument(
        "words", nargs="+", metavar="MODEL AUDIO [KEY=VALUE]", help="a model, then files or folders"
    )
    parser.add_argument("--format", choices=["text", "jsonl", "srt", "vtt", "ctm"], default="text")


def run(args: argparse.Namespace) -> None:
    from asrkit.data.audio import find_audio

    arguments = split_arguments(args.words)
    inputs = [Path(path) for path in arguments.paths[1:]]
    files = [file for path in inputs for file in (find_audio(path) if path.is_dir() else [path])]
    if not files:
        raise UserError(f"no audio files in {inputs[0]}" if inputs else "expected a model, then audio files")
    if args.format in ("srt", "vtt") and len(files) > 1:
        raise UserError(f"--format {args.format} takes one audio file at a time")
    recognizer, options = arguments.load(arguments.paths[0])
    from asrkit.report.formats import render

    # An id is a file's name without its ending, as in most corpora, unless that would make two alike.
    unique = len({file.stem for file in files}) == len(set(files))
    failed: list[Path] = []

    def waveforms(group: list[Path]) -> Iterator["np.ndarray"]:
        for file in group:
            try:
                yield recognizer.waveform(file)
            except UserError as error:
                log.error(f"asrkit: error: {error}")
                failed.append(file)

    for start in range(0, len(files), _FILES_AT_ONCE):
        group = files[start : start + _FILES_AT_ONCE]
        transcripts = iter(recognizer.decode(recognizer.encode(waveforms(group)), options))
        for file in group:
            if file not in failed:
                for line in render(args.format, file.stem if unique else str(file), next(transcripts)):
                    print(line)
            elif args.format == "text" and len(files) > 1:
                print()  # Line n stays that of file n.
    if failed:
        sys.exit(2)
