"""Mini LibriSpeech: python recipes/mini_librispeech/run.py [corpus=PATH] [KEY=VALUE ...]"""

import sys
from pathlib import Path

from asrkit.cli.recipe import run_recipe

URLS = [f"https://www.openslr.org/resources/31/{name}.tar.gz" for name in ("train-clean-5", "dev-clean-2")]

if __name__ == "__main__":
    corpora = [Path(word.removeprefix("corpus=")) for word in sys.argv if word.startswith("corpus=")]
    halved = any((corpus / "test-clean-tune").is_dir() for corpus in corpora)
    run_recipe("mini_librispeech_test_clean" if halved else "mini_librispeech", URLS)
