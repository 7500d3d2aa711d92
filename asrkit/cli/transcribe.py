"""asrkit transcribe"""

import argparse
from pathlib import Path

from asrkit.cli.decoding import EPILOG, split_arguments
from asrkit.cli.outputs import Outputs, add_output_arguments
from asrkit.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = EPILOG
    parser.add_argument(
        "words", nargs="+", metavar="MODEL AUDIO [KEY=VALUE]", help="a model, then files or folders"
    )
    add_output_arguments(parser, ["text", "jsonl", "srt", "vtt", "ctm"])


def run(args: argparse.Namespace) -> None:
    from asrkit.data.media import find_inputs

    arguments = split_arguments(args.words)
    inputs = [Path(path) for path in arguments.paths[1:]]
    files = [file for path in inputs for file in (find_inputs(path) if path.is_dir() else [path])]
    if not files:
        raise UserError(f"no audio files in {inputs[0]}" if inputs else "expected a model, then audio files")
    # An id is a file's name without its ending, as in most corpora, unless that would make two alike.
    unique = len({file.stem for file in files}) == len(set(files))
    outputs = Outputs([file.stem if unique else str(file) for file in files], args)
    recognizer, options = arguments.load(arguments.paths[0])
    signals = outputs.guarded(map(recognizer.signal, files))
    outputs.write(recognizer.transcripts(recognizer.encode(signals), options))
