"""LibriSpeech, 100 hours or, with recipe=librispeech_960, all: python recipes/librispeech/run.py corpus=PATH [KEY=VALUE ...]"""

from asrkit.cli.recipe import run_recipe

if __name__ == "__main__":
    run_recipe("librispeech_100")
