"""How a model's output columns spell words."""

import re
from collections.abc import Sequence

from asrkit.errors import UserError

WORD_START = "▁"
_SPECIAL = re.compile(
    r"<(?:/?s|pad|unk|blank|blk|eps|mask|bos|eos|sos|sos/eos|\|.*\|)>|\[(?:pad|unk|cls|sep|mask|blank)\]",
    re.IGNORECASE,
)


class Vocabulary:
    """A list of tokens, one a column. Words end at a space or `|`, or start at `▁`.

    `spellings[i]` is what column i prints, with a space for each word boundary in it: " " for a
    separator, " the" for "▁the", and "" for the blank and for special tokens such as "<unk>".
    """

    def __init__(self, tokens: Sequence[str], blank: int = 0) -> None:
        self.tokens = list(tokens)
        if not self.tokens or not all(isinstance(token, str) for token in self.tokens):
            raise UserError("a vocabulary is a list of strings, one for each column of the model's output")
        if not -len(self.tokens) <= blank < len(self.tokens):
            raise UserError(f"blank={blank} is outside the vocabulary of {len(self.tokens)} tokens")
        self.blank = blank % len(self.tokens)
        spellings = [
            "" if column == self.blank or _SPECIAL.fullmatch(token) else token.replace(WORD_START, " ")
            for column, token in enumerate(self.tokens)
        ]
        spellings = [" " if spelling == "<space>" else spelling for spelling in spellings]
        # Beside another kind of boundary, a bar is an ordinary character.
        if not any(" " in spelling for spelling in spellings):
            spellings = [spelling.replace("|", " ") for spelling in spellings]
        self.spellings = spellings

    def __len__(self) -> int:
        return len(self.tokens)

    def text(self, columns: Sequence[int]) -> str:
        return " ".join("".join([self.spellings[column] for column in columns]).split())

    def words(self, columns: Sequence[int]) -> list[tuple[str, int, int]]:
        """Each word of `text(columns)`, with the positions of its first and last token."""
        owners = [position for position, column in enumerate(columns) for _ in self.spellings[column]]
        spelled = "".join([self.spellings[column] for column in columns])
        return [(m.group(), owners[m.start()], owners[m.end() - 1]) for m in re.finditer(r"\S+", spelled)]
