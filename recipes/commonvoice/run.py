"""Common Voice: python recipes/commonvoice/run.py corpus=PATH [KEY=VALUE ...]"""

from asrkit.cli.recipe import run_recipe

if __name__ == "__main__":
    run_recipe("commonvoice")
