"""Time every command and API call on a small and a large input, each in a new process, start-up included.

    python scripts/bench/commands.py TRAIN TEST TEXT FOLDER

The large inputs are the two corpora, the first hour of TEST as one recording, and TEXT. The small ones are
their first few utterances and lines. Every row uses the model that the large training leaves in FOLDER.
"""

import argparse
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path

import numpy as np
import soundfile

from asrkit.data.audio import read_utterance
from asrkit.data.importers import load_corpus
from asrkit.files import read_lines
from asrkit.report.tables import table

RATE = 16000
TRAIN = "data.train={size}/train.jsonl data.dev=small/test.jsonl trainer.max_epochs=2"
LOAD = "import asrkit; model = asrkit.load('large/run'); "
EVALUATE = "evaluate large/run {size}/test.jsonl"
BEAM = "search=beam search.lm=large/lm.arpa"
LOSS = (
    "import asrkit, torch; b = 1 if '{size}' == 'small' else 32; name, t, u, v = %s; "
    "logits = torch.randn(b, t, *[u + 1] * (name == 'rnnt_loss'), v, requires_grad=True); "
    "getattr(asrkit, name)(logits, torch.randint(1, v, (b, u)), [t] * b, [u] * b).sum().backward()"
)
COMMANDS = {
    "--help": "--help",
    "prepare": "prepare {size}/bare.jsonl -o out/list.jsonl",
    "train": "train model=conformer_streaming " + TRAIN + " run_dir={size}/run",
    "lm train": "lm train {size}/text.txt -o {size}/lm.arpa --prune 0 0 1",
    "lm perplexity": "lm perplexity {size}/lm.arpa {size}/train.jsonl",
    "evaluate, greedy": EVALUATE + " search=greedy -o {size}/greedy",
    "evaluate, beam and LM": f"{EVALUATE} {BEAM} -o {{size}}/beam",
    "evaluate, joint": EVALUATE + " search=joint -o out",
    "tune, beam and LM": "tune large/run {size}/test.jsonl " + BEAM,
    "score": "score {size}/test.jsonl {size}/beam/hypotheses.jsonl",
    "compare": "compare {size}/greedy {size}/beam -o out/page.html",
    "transcribe": "transcribe large/run {size}/talk.flac search=beam --format srt",
    "align": "align large/run {size}/talk.flac {size}/talk.txt",
    "stream": "stream large/run {size}/talk.flac search=beam",
    "export": "export {size}/run -o out",
}
CALLS = {
    "load": "import asrkit; asrkit.load('{size}/run')",
    "transcribe": LOAD + "model.transcribe('{size}/talk.flac', search='beam')",
    "align": LOAD + "model.align('{size}/talk.flac', open('{size}/talk.txt').read())",
    "stream": LOAD + "live = model.stream(search='beam'); "
    "[live.push(block) for block in model.signal('{size}/talk.flac')]; live.finish()",
    "CtcDecoder, LM": "import asrkit, json, numpy; tokens = json.load(open('tokens.json')); "
    "asrkit.CtcDecoder(tokens, lm='large/lm.arpa').decode_batch(numpy.load('{size}/ctc.npz').values())",
    "ctc_loss": LOSS % "'ctc_loss', 375, 80, 5000",
    "rnnt_loss": LOSS % "'rnnt_loss', 200, 40, 500",
}


def write_inputs(args: argparse.Namespace) -> None:
    train, test = load_corpus(args.train), load_corpus(args.test)
    for size, (utterances, seconds, lines) in {"small": (20, 5, 1000), "large": (None, 3600, None)}.items():
        folder = args.folder / size
        train.spread(utterances or len(train)).write(folder / "train.jsonl")
        test.spread(utterances or len(test)).write(folder / "test.jsonl")
        # With no durations, `prepare` has to find them.
        bare = ({"audio": each.audio, "text": each.text} for each in load_corpus(folder / "train.jsonl"))
        (folder / "bare.jsonl").write_text("".join(json.dumps(row) + "\n" for row in bare))
        said = test.select(
            np.arange(1 + np.searchsorted(test.durations.cumsum(), seconds)).clip(max=len(test) - 1)
        )
        soundfile.write(folder / "talk.flac", np.concatenate([read_utterance(u, RATE) for u in said]), RATE)
        (folder / "talk.txt").write_text("\n".join(each.text for each in said))
        (folder / "text.txt").write_text("".join(islice(read_lines(args.text), lines)))


def write_emissions() -> None:
    import torch

    import asrkit

    recognizer = asrkit.load("large/run")
    Path("tokens.json").write_text(json.dumps(recognizer.tokenizer.vocabulary.tokens))
    for size in ("small", "large"):
        arrays = []
        for batch in recognizer.encode(map(recognizer.model.form.stream, load_corpus(f"{size}/test.jsonl"))):
            with torch.inference_mode():
                rows = (
                    zip(recognizer.model.ctc.log_probs(batch.output[0]), batch.output[1], strict=True)
                    if batch.output
                    else ()
                )
                arrays += [row[:count].numpy() for row, count in rows]
        np.savez(f"{size}/ctc.npz", *arrays)


def timed(arguments: list[str]) -> str:
    """Seconds, and the peak of memory."""
    shutil.rmtree("out", ignore_errors=True)
    with Path("log.txt").open("a") as log:
        print("$", *arguments, file=log, flush=True)
        started = time.perf_counter()
        process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {shlex.join(arguments)}. See {Path('log.txt').absolute()}.")
    return f"{time.perf_counter() - started:.1f} s, {usage.ru_maxrss / 1e6:.1f} GB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("train", "test", "text", "folder"):
        parser.add_argument(name, type=lambda path: Path(path).absolute())
    parser.add_argument("--only", default="", metavar="PATTERN", help="after a whole run, repeat these rows")
    args = parser.parse_args()
    # A child's peak of memory starts from its parent's, so the heavy preparations run apart.
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        if not args.only:
            pool.submit(write_inputs, args).result()
        os.chdir(args.folder)
        rows = []
        for name, template in {
            **COMMANDS,
            **{f"Python: {name}": code for name, code in CALLS.items()},
        }.items():
            if not re.search(args.only, name):
                continue
            if "CtcDecoder" in name:
                pool.submit(write_emissions).result()
            rows.append([name])
            for size in ("small", "large"):
                if name == "train":
                    shutil.rmtree(f"{size}/run", ignore_errors=True)
                filled = template.format(size=size)
                rows[-1].append(
                    timed(["-m", "asrkit", *filled.split()] if name in COMMANDS else ["-c", filled])
                )
            print(*rows[-1], sep="  ", file=sys.stderr)
    print(table(["", "small", "large"], rows))


if __name__ == "__main__":
    main()
