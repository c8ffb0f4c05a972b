"""The command line, from start to exit. `ask` gets a tenth of the rows, `audit` a file per hundred."""

import os
import subprocess
import sys
from itertools import groupby
from operator import itemgetter
from pathlib import Path

from huggingface_hub.constants import HF_HOME

from benchmarks.speed.groups.documents import make_collection
from benchmarks.speed.inputs import draw_planted_history
from benchmarks.speed.timing import Case

SIZES, UNIT = (2_000, 20_000), "rows"
ASK = ["ask", "tenth.csv", "What is the seasonal 1 of subject 1?"]
WITHOUT_INPUT = {"`--help`": ["--help"], "`demo`": ["demo"]}
COMMANDS = {
    "`ask`": ASK,
    "`ask`, with its embeddings cached": ASK,
    "`fit`": ["fit", "rows.csv", "-o", "model.npz"],
    "`backtest`": ["backtest", "rows.csv"],
    "`stale`": ["stale", "rows.csv"],
    "`stale`, of a saved model": ["stale", "model.npz"],
    "`refresh`, of a saved model": ["refresh", "model.npz", "--budget", "100"],
    "`report`": ["report", "rows.csv"],
    "`audit`": ["audit", "handbook"],
}


def run_command(arguments):
    # An empty cache of embeddings, but the models that are already downloaded.
    environment = os.environ | {"XDG_CACHE_HOME": str(Path.cwd()), "HF_HOME": HF_HOME}
    program = Path(sys.executable).with_name("perishable")
    subprocess.run([program, *arguments], env=environment, stdout=subprocess.DEVNULL, check=True)


def write_handbook(chunk_count):
    for source, chunks in groupby(make_collection(chunk_count), itemgetter("source")):
        path = Path("handbook", source)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("\n\n".join(chunk["text"] for chunk in chunks))


def generate_cases(size):
    write_handbook(size // 10)
    history = draw_planted_history(size).history
    history.to_csv("rows.csv", index=False)
    history.sample(frac=0.1, random_state=0).to_csv("tenth.csv", index=False)
    for name, arguments in ((WITHOUT_INPUT if size == SIZES[0] else {}) | COMMANDS).items():
        yield Case(name, arguments.copy, run_command, cold=True)
