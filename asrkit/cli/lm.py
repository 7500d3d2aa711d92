"""`asrkit lm`: train an n-gram language model, or measure one's perplexity."""

import argparse
import json
import logging
from pathlib import Path

from asrkit.errors import UserError
from asrkit.lm.text import UNITS, in_units, read_text
from asrkit.text.normalize import CASES, Normalizer
from asrkit.text.tokenizers import Tokenizer

log = logging.getLogger(__name__)

HAS_SUBCOMMANDS = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", required=True)
    about = "estimate an n-gram LM with modified Kneser-Ney smoothing"
    train = actions.add_parser("train", help=about, description=about)
    train.set_defaults(action=_train)
    add = train.add_argument
    add("-o", "--output", metavar="LM", type=Path, required=True, help="the ARPA file; .gz and .xz pack it")
    add("--order", metavar="N", type=int, default=4, help="the longest n-gram (default: 4)")
    add(
        "--prune",
        metavar="COUNT",
        type=int,
        nargs="+",
        default=(),
        help="for each order, drop n-grams seen at most this often; the last count serves higher orders",
    )
    add("--workers", metavar="N", type=int, help="threads (default: one a core, up to 4)")
    _add_text_arguments(train, "train", "word, or char for Chinese and the like")

    about = "measure how well an n-gram LM predicts a text"
    perplexity = actions.add_parser("perplexity", help=about, description=about)
    perplexity.set_defaults(action=_perplexity)
    perplexity.add_argument("lm", metavar="LM", type=Path, help="an ARPA file or a KenLM binary")
    perplexity.add_argument("--json", action="store_true", help="print the figures as JSON")
    _add_text_arguments(perplexity, "dev", "the LM's")


def _add_text_arguments(parser: argparse.ArgumentParser, split: str, unit: str) -> None:
    add = parser.add_argument
    add("text", metavar="TEXT", type=Path, nargs="+", help="a sentence a line (plain, .gz, .xz), or a corpus")
    add("--unit", choices=UNITS, help=f"what the LM predicts; token needs --model (default: {unit})")
    add("--model", help="normalise the text as this recogniser does, and use its tokens")
    add("--case", choices=CASES, help="the letter case to bring the text to")
    add("--keep-punctuation", action="store_true", help="keep punctuation, and tags such as <unk>")
    add("--split", default=split, help=f"of a corpus that has several (default: {split})")
    add("--encoding", default="utf-8", help="the encoding of the text (default: utf-8)")


def run(args: argparse.Namespace) -> None:
    args.action(args)


def _text_tools(args: argparse.Namespace) -> tuple[Normalizer | None, Tokenizer | None]:
    """What the options say about the text. Without a normaliser, the text itself decides."""
    if args.model:
        if args.case or args.keep_punctuation:
            raise UserError("--model sets case and punctuation: leave out --case and --keep-punctuation")
        from asrkit.infer.folder import load_text_tools

        return load_text_tools(args.model)
    if args.case or args.keep_punctuation:
        return Normalizer(args.case or "keep", "keep" if args.keep_punctuation else "remove"), None
    return None, None


def _train(args: argparse.Namespace) -> None:
    from asrkit.lm.estimate import train_ngram

    normalizer, tokenizer = _text_tools(args)
    text = read_text(args.text, normalizer, args.encoding, args.split)
    unit = args.unit or text.natural_unit()
    sentences = in_units(text.sentences, unit, tokenizer)
    log.info("Unit: %s. Normalisation: %s", unit, text.normalizer.describe())
    sizes = train_ngram(sentences, args.output, args.order, args.prune, args.workers)
    print(f"{args.output}: " + ", ".join(f"{size:,} {n}-grams" for n, size in enumerate(sizes, 1)))


def _perplexity(args: argparse.Namespace) -> None:
    from asrkit.lm.ngram import load_lm
    from asrkit.lm.perplexity import perplexity

    normalizer, tokenizer = _text_tools(args)
    text = read_text(args.text, normalizer or Normalizer("keep"), args.encoding, args.split)
    result = perplexity(load_lm(args.lm), text, args.unit, tokenizer, match_case=not args.case)
    print(json.dumps(result.as_dict(), ensure_ascii=False, indent=2) if args.json else result.summary())
