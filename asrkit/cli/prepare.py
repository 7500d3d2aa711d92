"""`asrkit prepare`: any corpus in, a manifest and a health report out."""

import argparse
import logging
import sys
from functools import lru_cache, partial
from pathlib import Path

from asrkit.errors import UserError

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a manifest, a table or a corpus's folder")
    parser.add_argument(
        "-o", "--output", type=Path, help="the JSONL manifest to write; without it, only report"
    )
    parser.add_argument("--split", help="train, dev, test or the corpus's own name for a part")
    parser.add_argument("--encoding", default="utf-8", help="of the text files, such as gbk or utf-16")
    parser.add_argument("--phones", action="store_true", help="take TIMIT's 39 phones in place of its words")
    parser.add_argument(
        "--decode", action="store_true", help="decode all audio, to find silence and deep damage"
    )


def run(args: argparse.Namespace) -> None:
    from asrkit.data.audio import AUDIO_SUFFIXES, probe
    from asrkit.data.health import examine
    from asrkit.data.importers import Reader, read_corpus

    output = args.output and args.output.expanduser()
    if output and (
        output.suffix.lower() in (*AUDIO_SUFFIXES, ".gz", ".xz") or (output.exists() and not output.is_file())
    ):
        raise UserError(f"{output}: cannot be the manifest. Name a file that ends in .jsonl.")
    reader = Reader(
        args.encoding,
        extract_to=output and output.resolve().with_name(f"{output.stem}.audio"),
        phones=args.phones,
        probe=lru_cache(1 << 20)(partial(probe, verify=True)),
    )
    corpus = read_corpus(args.source, args.split, reader)
    if output and output.exists() and any(output.samefile(file) for file in reader.files):
        raise UserError(f"{output}: is part of the source, and would be overwritten. Choose another name.")
    health = examine(corpus, reader.probe, args.decode)
    if output:
        health.corpus.write(output)
        log.info("wrote %s", output)
    encoding = sys.stdout.encoding or "utf-8"  # The alphabet may hold what the terminal cannot show.
    print(health.report(reader.notes).encode(encoding, "backslashreplace").decode(encoding))
