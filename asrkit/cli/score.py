"""`asrkit score`: error rates of any system's hypotheses."""

import argparse
import json
import logging
from pathlib import Path

from asrkit.errors import UserError
from asrkit.files import read_lines, replacing
from asrkit.text.normalize import Normalizer
from asrkit.text.scoring import alignment, score
from asrkit.text.transcripts import read_transcripts

log = logging.getLogger(__name__)

Pairs = dict[str, tuple[str, str | None]]  # By id: the reference, and its hypothesis if there is one.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("ref", metavar="REF", type=Path, help="references: Kaldi text, TSV, CSV, JSON lines or sclite trn")
    add("hyp", metavar="HYP", type=Path, help="hypotheses, in any of those formats")
    add("--json", action="store_true", help="print the rates as fractions, with their counts")
    add("--alignments", metavar="FILE", type=Path, help="write each reference above its hypothesis")
    add("--keep-case", action="store_true", help="count a difference of case as an error")
    add("--keep-punctuation", action="store_true", help="keep punctuation, and tags such as <unk>")
    add("--phones", action="store_true", help="the texts are phones: keep them as they are, and report PER")
    add("--no-ids", action="store_true", help="the files are plain text: pair them line by line")
    add("--encoding", default="utf-8", help="the encoding of both files (default: utf-8)")


def run(args: argparse.Namespace) -> None:
    if (
        args.alignments
        and args.alignments.exists()
        and any(map(args.alignments.samefile, (args.ref, args.hyp)))
    ):
        raise UserError(f"{args.alignments}: the alignments would overwrite an input. Name another file.")
    pairs = (_pair_by_line if args.no_ids else _pair_by_id)(args.ref, args.hyp, args.encoding)
    missing = [key for key, (_, hypothesis) in pairs.items() if hypothesis is None]
    if missing:
        shown = ", ".join(missing[:5]) + (", ..." if len(missing) > 5 else "")
        log.warning(
            "%s lacks %d of %d ids, which count as deletions: %s", args.hyp, len(missing), len(pairs), shown
        )

    written = [reference for reference, _ in pairs.values()]
    normalizer = Normalizer(
        "keep" if args.keep_case or args.phones else Normalizer.for_corpus(written[:1000]).case,
        "keep" if args.keep_punctuation or args.phones else "remove",
    )
    references = normalizer.many(written)
    hypotheses = normalizer.many(hypothesis or "" for _, hypothesis in pairs.values())
    if not any(references):
        log.warning("%s has no words, so each rate is the number of insertions", args.ref)
    result = score(references, hypotheses, args.phones)

    if args.alignments:
        with replacing(args.alignments) as path, path.open("w", encoding="utf-8") as file:
            for key, reference, hypothesis in zip(pairs, references, hypotheses, strict=True):
                file.write(f"{key}\n{alignment(reference, hypothesis)}\n\n")
    if args.json:
        extra = {"missing_hypotheses": len(missing), "normalization": normalizer.describe()}
        print(json.dumps(result.as_dict() | extra, indent=2))
    else:
        print(result.summary() + (f"; {len(missing)} have no hypothesis" if missing else ""))
        print(f"Normalisation: {normalizer.describe()}")


def _pair_by_id(ref: Path, hyp: Path, encoding: str) -> Pairs:
    references = read_transcripts(ref, "reference", encoding)
    if not references:
        raise UserError(f"{ref}: has no references")
    hypotheses = read_transcripts(hyp, "hypothesis", encoding)
    if extra := [key for key in hypotheses if key not in references]:
        raise UserError(
            f"{hyp}:{hypotheses[extra[0]].line}: the id '{extra[0]}' has no reference "
            f"({len(extra)} of {len(hypotheses)} ids have none). The ids in {ref} look like "
            f"'{next(iter(references))}'. For files without ids, use --no-ids."
        )
    return {
        key: (text, hypotheses[key].text if key in hypotheses else None)
        for key, (text, _) in references.items()
    }


def _pair_by_line(ref: Path, hyp: Path, encoding: str) -> Pairs:
    references, hypotheses = list(read_lines(ref, encoding)), list(read_lines(hyp, encoding))
    if not references:
        raise UserError(f"{ref}: has no references")
    if len(references) != len(hypotheses):
        raise UserError(
            f"{ref} has {len(references)} lines and {hyp} has {len(hypotheses)}. They must match."
        )
    return {f"line {n}": pair for n, pair in enumerate(zip(references, hypotheses, strict=True), 1)}
