"""asrkit export"""

import argparse
import logging
from pathlib import Path
from tempfile import TemporaryDirectory

from asrkit.errors import UserError

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model or run folder, or a Hugging Face name")
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="DIR", help="a new or empty folder"
    )
    parser.add_argument(
        "--format",
        choices=["hf", "asrkit"],
        default="hf",
        help="hf: wav2vec2 or Whisper for transformers; asrkit: a model folder that works offline",
    )


def run(args: argparse.Namespace) -> None:
    output = args.output.expanduser().resolve()
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise UserError(f"{args.output} is not an empty folder, and export overwrites nothing")
    from asrkit.infer.export import export_hf
    from asrkit.infer.loading import read_model

    recognizer = read_model(args.model)
    output.parent.mkdir(parents=True, exist_ok=True)
    # The folder appears whole or not at all.
    with TemporaryDirectory(prefix=f".{output.name}.", dir=output.parent) as scratch:
        (folder := Path(scratch, "model")).mkdir()
        if args.format == "hf":
            export_hf(recognizer, folder)
        else:
            recognizer.save(folder)
        folder.replace(output)
    log.info(f"wrote {args.output}")
