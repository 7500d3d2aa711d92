"""CMU AN4: python recipes/an4/run.py [corpus=PATH] [KEY=VALUE ...]"""

from asrkit.cli.recipe import run_recipe

if __name__ == "__main__":
    run_recipe("an4", urls=["https://github.com/cmusphinx/an4/archive/HEAD.tar.gz"])
