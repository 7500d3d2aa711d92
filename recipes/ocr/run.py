"""Lines of text: python recipes/ocr/run.py [corpus=PATH] [KEY=VALUE ...]"""

from pathlib import Path

import fonts
from render import render_corpus

from asrkit.cli import train
from asrkit.cli.main import plain_errors
from asrkit.cli.recipe import parse, recipe_parser
from asrkit.data.importers import split_role, splits
from asrkit.errors import UserError

LINES = 16_000


def main() -> None:
    parser = recipe_parser("ocr")
    parser.add_argument("--text", type=Path, metavar="FILE", help="render this text, not Python's manual")
    parser.add_argument(
        "--fonts", type=Path, metavar="DIR", help="render in these fonts, not the ocr extra's"
    )
    parser.add_argument("--lines", type=int, help=f"how many to render for training (default: {LINES})")
    args = parse(parser)
    own = [word.removeprefix("corpus=") for word in args.overrides if word.startswith("corpus=")]

    def rendered() -> Path:
        if args.lines is not None and args.lines < 1:
            raise UserError(f"--lines must be at least 1, not {args.lines}")
        families = fonts.in_folder(args.fonts) if args.fonts else fonts.packaged()
        return render_corpus(families, args.text, args.lines or LINES)

    with plain_errors():
        if own and (args.text or args.fonts or args.lines):
            raise UserError(
                "--text, --fonts and --lines are for rendering, and corpus= names your own images"
            )
        overlay = ["recipe=ocr"]
        if args.lines and 0 < args.lines < LINES:  # As many steps as usual.
            overlay.append(f"trainer.max_epochs={round(LINES / args.lines)}")
        if own:  # Its size is unknown, so the model and the schedule are left to `auto`.
            roles = ["train", *{"test"} & set(map(split_role, splits(own[-1])))]
            overlay = ["model=conformer_ctc", *(f"data.{role}={own[-1]}" for role in roles)]
        args.overrides = overlay + args.overrides
        train.run(args, rendered)


if __name__ == "__main__":
    main()
