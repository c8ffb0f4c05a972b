"""Benchmark cases, and the measurement of their time and memory."""

import asyncio
import gc
import resource
import statistics
import threading
import time
import tracemalloc
from collections.abc import Callable
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

import psutil

MIN_ROUNDS, MAX_ROUNDS = 3, 200
LOOP = asyncio.new_event_loop()


@dataclass
class Case:
    """In each round, `make_input` runs untimed, and `call` and every peer receive its result.

    A `cold` case runs once without a warm-up, because it is slow or its start-up time is what matters.
    """

    name: str
    make_input: Callable
    call: Callable
    peers: dict[str, Callable] = field(default_factory=dict)
    cold: bool = False


@dataclass
class Result:
    seconds: float
    peer_seconds: dict[str, float]
    megabytes: float


def make_blocking(function):
    async def await_call(argument):
        return await function(argument)

    return lambda argument: LOOP.run_until_complete(await_call(argument))


def make_sync_and_async_cases(name, make_input, method, subject, peers=None, **arguments):
    """Yield a case for `method` of `subject` and `peers`, and one for its async variant."""

    def bind_sync(target):
        return partial(getattr(target, method), **arguments)

    def bind_async(target):
        return make_blocking(partial(getattr(target, f"a{method}"), **arguments))

    for label, bind in {name: bind_sync, f"{name}, async": bind_async}.items():
        yield Case(
            label, make_input, bind(subject), {peer: bind(item) for peer, item in (peers or {}).items()}
        )


def get_cpu_time():
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def time_call(call, argument, clock):
    start = clock()
    call(argument)
    return clock() - start


def measure_once(case, clock):
    argument = case.make_input()
    with sample_resident_memory() as samples:
        seconds = time_call(case.call, argument, clock)
    with sample_resident_memory():  # so that the peers pay for the sampling too
        peers = {name: time_call(call, argument, clock) for name, call in case.peers.items()}
    return Result(seconds, peers, (max(samples) - samples[0]) / 1e6)


def measure_repeatedly(case, clock, seconds):
    calls = [case.call, *case.peers.values()]
    argument = case.make_input()
    for call in calls:
        call(argument)
    durations, end = [[] for _ in calls], clock() + seconds
    for round_index in range(MAX_ROUNDS):
        if round_index >= MIN_ROUNDS and clock() > end:
            break
        argument = case.make_input()
        gc.disable()  # as timeit does: a collection would be charged to whichever call is running
        # The first call finds the input outside the CPU cache, so the order rotates.
        for index in range(round_index, round_index + len(calls)):
            durations[index % len(calls)].append(time_call(calls[index % len(calls)], argument, clock))
        gc.enable()
    median, *peer_seconds = map(statistics.median, durations)
    return Result(median, dict(zip(case.peers, peer_seconds, strict=True)), measure_allocations(case))


def measure_allocations(case):
    argument = case.make_input()
    tracemalloc.start()
    case.call(argument)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


@contextmanager
def sample_resident_memory():
    """Yield a list of the resident bytes of this process and its children. The first precedes the block."""
    process, done = psutil.Process(), threading.Event()

    def take_sample():
        with suppress(psutil.NoSuchProcess):
            samples.append(sum(item.memory_info().rss for item in [process, *process.children(True)]))

    def sample_until_done():
        while not done.wait(0.05):
            take_sample()

    samples, sampler = [], threading.Thread(target=sample_until_done)
    take_sample()
    sampler.start()
    try:
        yield samples
    finally:
        done.set()
        sampler.join()
        take_sample()
