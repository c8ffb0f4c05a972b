"""Runs a group and prints its table.

A group is a module in groups/. Its docstring heads the table, and `generate_cases(size)` runs for each
of its `SIZES`, which count `UNIT`. It runs in a temporary directory.
"""

import time
from collections import defaultdict
from contextlib import chdir
from importlib import import_module
from tempfile import TemporaryDirectory

from benchmarks.speed.timing import get_cpu_time, measure_once, measure_repeatedly

LEGEND = """\
Each cell has a figure for each size of input. Times are medians over rounds in which the call and its peers
alternate on the same new input, with the garbage collector paused. The ratio is its time over the peer's.
Memory is the most that Python and NumPy allocate in one call. A call marked * runs once, cold, and its
memory is the growth in resident memory, with child processes, sampled every 50 ms."""


def print_group(name, options):
    group = import_module(f"benchmarks.speed.groups.{name}")
    sizes = group.SIZES[:1] if options.smoke else group.SIZES
    clock = get_cpu_time if options.cpu else time.perf_counter
    results = defaultdict(dict)
    for size in sizes:
        with TemporaryDirectory() as directory, chdir(directory):
            for case in group.generate_cases(size):
                cold = case.cold or options.smoke
                result = (
                    measure_once(case, clock) if cold else measure_repeatedly(case, clock, options.seconds)
                )
                results[case.name + " *" * cold][size] = result

    print(f"\n### {name.capitalize()}: {' / '.join(f'{size:,}' for size in sizes)} {group.UNIT}\n")
    print(f"{group.__doc__.strip()}\n\n| Call | ms | Peak MB | Peer | Peer ms | Ratio |\n{'|---' * 6}|")
    for call, by_size in results.items():
        for row in format_rows(call, [by_size.get(size) for size in sizes]):
            print(f"| {' | '.join(row)} |")


def format_rows(call, results):
    """Return one table row per peer. The first also holds the call's own figures."""

    def format_cell(get_value):
        return " / ".join(format_number(get_value(result)) if result else "-" for result in results)

    def format_peer_cells(peer):
        peer_cell = format_cell(lambda result: 1000 * result.peer_seconds[peer])
        return [peer, peer_cell, format_cell(lambda result: result.seconds / result.peer_seconds[peer])]

    own_cells = [
        call,
        format_cell(lambda result: 1000 * result.seconds),
        format_cell(lambda result: result.megabytes),
    ]
    first, *others = [format_peer_cells(peer) for peer in next(filter(None, results)).peer_seconds] or [
        [""] * 3
    ]
    return [own_cells + first, *([""] * 3 + other for other in others)]


def format_number(number):
    return f"{number:,.0f}" if number >= 100 else f"{round(number, 3):.3g}"
