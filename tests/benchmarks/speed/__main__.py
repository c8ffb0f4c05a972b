"""Times every feature through every interface, on small and large inputs, beside its peers. Prints Markdown.

    python tests/benchmarks/speed [GROUP ...]

chronofy is timed too if it is installed (pip install --no-deps chronofy), and PostgreSQL if it is found
(see tests/support/postgres.py).
"""

import argparse
import multiprocessing
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from benchmarks.speed.tables import LEGEND, print_group

GROUPS = sorted(path.stem for path in Path(__file__).with_name("groups").glob("*.py"))

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"{', '.join(GROUPS)}; by default all")
parser.add_argument("--seconds", type=float, default=0.3, help="how long to repeat each call, at each size")
parser.add_argument("--cpu", action="store_true", help="on a busy machine: CPU time, without that of servers")
parser.add_argument("--smoke", action="store_true", help="only check that each call runs, on the small input")
options = parser.parse_args()
if unknown := set(options.groups) - set(GROUPS):
    parser.error(f"there is no group {min(unknown)!r}. Choose from {', '.join(GROUPS)}.")

print(LEGEND, flush=True)
failed = []
for group in options.groups or GROUPS:
    # A process each, so that no group inherits another's imports, caches or heap.
    process = multiprocessing.get_context("spawn").Process(target=print_group, args=(group, options))
    process.start()
    process.join()
    if process.exitcode:
        failed.append(group)
sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
