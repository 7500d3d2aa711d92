"""KenLM's binary models, queried through the optional kenlm package."""

import math
import mmap
from pathlib import Path
from typing import Any

from asrkit.errors import UserError
from asrkit.lm.automaton import new_table
from asrkit.lm.ngram import CALLBACK, NgramLM

_LN10 = math.log(10)


class KenlmBinary(NgramLM):
    """Its table holds only the 1-gram scores. Compiled code calls back into Python for the rest."""

    def __init__(self, path: Path) -> None:
        try:
            import kenlm
        except ImportError:
            raise UserError(
                f"{path}: a KenLM binary needs the kenlm package (pip install kenlm). "
                "The ARPA file that it was built from needs nothing, and decodes faster."
            ) from None
        try:
            self.model, self.new_state = kenlm.Model(str(path)), kenlm.State
        except (OSError, UnicodeError) as error:
            raise UserError(f"{path}: KenLM cannot read it: {' '.join(str(error).split())}") from None
        # The package does not list a model's words, but the file ends with them.
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            words = ["", *data[data.rfind(b"<unk>\0") : -1].decode(errors="replace").split("\0")]
        if not {"<s>", "</s>"} <= set(words):
            raise UserError(f"{path}: its word list is missing: it is truncated, or was built with -v")
        table = new_table(0, direct=len(words))
        table["score"][1 : len(words)] = [
            _LN10 * self.model.score(w, bos=False, eos=False) for w in words[1:]
        ]
        super().__init__(path, table, words, self.model.order)

    def callback(self) -> Any:
        start = self.new_state()
        self.model.BeginSentenceWrite(start)
        states, numbers, score = {self.marks[0]: start}, {start: self.marks[0]}, 0.0

        def answer(context: int, word: int) -> float:
            nonlocal score
            if word < 0:
                return score
            state = self.new_state()
            score = _LN10 * self.model.BaseScore(states[context], self.words[word], state)
            number = numbers.setdefault(state, self.marks[0] + len(numbers))
            states[number] = state
            return number

        return CALLBACK(answer)
