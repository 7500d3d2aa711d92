"""LibriSpeech: python recipes/librispeech/run.py corpus=PATH [recipe=librispeech_960] [KEY=VALUE ...]"""

from asrkit.cli.recipe import run_recipe

if __name__ == "__main__":
    run_recipe("librispeech_100")
