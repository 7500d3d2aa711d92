"""`asrkit prepare`: any corpus in, a manifest and a health report out."""

import argparse
import json
import logging
import sys
from functools import lru_cache, partial
from pathlib import Path

from asrkit.errors import UserError
from asrkit.files import write_text

log = logging.getLogger(__name__)

_LONGEST_SECONDS = 20.0
_WORST_SHOWN = 20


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
    parser.add_argument("--model", help="align with it, to cut long recordings and find misfit transcripts")
    parser.add_argument(
        "--max-seconds", type=float, help=f"with --model, cut what is longer (default: {_LONGEST_SECONDS:g})"
    )
    parser.add_argument(
        "--ranking",
        type=Path,
        metavar="FILE",
        help="with --model, list all transcripts here, the worst first",
    )


def run(args: argparse.Namespace) -> None:
    from asrkit.data.importers import splits

    only_reports = not (args.split or args.output or args.ranking)
    if only_reports and len(names := splits(args.source, args.encoding)) > 1:
        for number, name in enumerate(names):
            print("\n" * bool(number) + f"{'split':<12}{name}")
            _prepare(args, name)
    else:
        _prepare(args, args.split)


def _prepare(args: argparse.Namespace, split: str | None) -> None:
    from asrkit.data.health import examine
    from asrkit.data.importers import Reader, read_corpus
    from asrkit.data.media import INPUT_SUFFIXES, probe

    output, ranking = args.output, args.ranking
    longest = _LONGEST_SECONDS if args.max_seconds is None else args.max_seconds
    if not args.model and (ranking or args.max_seconds is not None):
        raise UserError("--ranking and --max-seconds need --model")
    if not longest >= 1:
        raise UserError(f"--max-seconds must be at least 1, not {longest:g}")
    if output and ranking and output.resolve() == ranking.resolve():
        raise UserError(f"{output}: cannot be both the manifest and the ranking")
    written = {role: path for role, path in (("manifest", output), ("ranking", ranking)) if path}
    for role, path in written.items():
        if path.suffix.lower() in (*INPUT_SUFFIXES, ".gz", ".xz") or (path.exists() and not path.is_file()):
            raise UserError(f"{path}: cannot be the {role}. Name a file that ends in .jsonl.")
    reader = Reader(
        args.encoding,
        extract_to=output and output.resolve().with_name(f"{output.stem}.audio"),
        phones=args.phones,
        probe=lru_cache(1 << 20)(partial(probe, verify=True)),
    )
    corpus = read_corpus(args.source, split, reader)
    for path in written.values():
        if path.exists() and any(path.samefile(file) for file in reader.files):
            raise UserError(f"{path}: is part of the source, and would be overwritten. Choose another name.")
    worst = []
    if args.model:
        from asrkit.infer.curation import curate
        from asrkit.infer.loading import load

        curation = curate(load(args.model), corpus, longest)
        corpus, rows = curation.corpus, curation.ranking
        reader.notes += curation.notes
        if ranking:
            write_text(ranking, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
            log.info("wrote %s", ranking)
        if not len(corpus):
            raise UserError(f"no transcript fits its audio, as {args.model} hears it. {curation.notes[-1]}")
        worst = [f"worst fits (near 0 is right): {min(len(rows), _WORST_SHOWN)} of {len(rows)}"]
        worst += [f"  {row['origin']}: {row['id']}: {row['misfit']:.2f}" for row in rows[:_WORST_SHOWN]]
    health = examine(corpus, reader.probe, args.decode)
    if output:
        health.corpus.write(output)
        log.info("wrote %s", output)
    encoding = sys.stdout.encoding or "utf-8"  # The alphabet may hold what the terminal cannot show.
    report = "\n".join([health.report(reader.notes), *worst])
    print(report.encode(encoding, "backslashreplace").decode(encoding))
