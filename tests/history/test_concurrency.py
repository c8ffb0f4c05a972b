"""Concurrent threads and processes on one history."""

import gc
import mmap
import multiprocessing
import os
import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

from perishable.facts import timeline
from perishable.history.sql import tables
from support.histories import NEW, OLD, get_status, make_freshness, make_price, read_records

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork"),
    pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning"),
]

WRITER_COUNT = READER_COUNT = 8
KILL_COUNT, KILLS_PER_ROUND, BATCH_SIZE, MAX_BATCH_COUNT = 100, 4, 6, 20_000
STARTED, ACKNOWLEDGED = 1, 2


@pytest.fixture
def fork():
    """Return a function that starts a child process, which is killed when the test ends."""
    gc.collect()  # a child that finalized other tests' objects would join threads that it lacks
    with ExitStack() as children:

        def start_worker(run_worker, *arguments):
            child = multiprocessing.get_context("fork").Process(target=run_worker, args=arguments)
            child.start()
            children.callback(child.kill)
            return child

        yield start_worker


def join_successfully(children):
    for child in children:
        child.join(60)
    return all(child.exitcode == 0 for child in children)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def make_batch(writer, number):
    return [make_price(number, "2026-01-01", f"{writer} {number} {row}") for row in range(BATCH_SIZE)]


def test_killed_writers_lose_no_acknowledged_batch(database, fork, monkeypatch):
    monkeypatch.setattr(tables, "CHUNK_ROWS", BATCH_SIZE // 3)  # so that a batch is several statements
    freshness = make_freshness(database, database_timeout=60)
    freshness.observe(OLD)
    states = np.frombuffer(mmap.mmap(-1, WRITER_COUNT * MAX_BATCH_COUNT), np.uint8).reshape(WRITER_COUNT, -1)
    check_counts = np.frombuffer(mmap.mmap(-1, READER_COUNT * 8), np.int64)
    stop_flag = mmap.mmap(-1, 1)

    def write_batches(writer):
        for number in range(np.count_nonzero(states[writer]), MAX_BATCH_COUNT):
            # The writers also compete for the same rows, each in a different order.
            shared = make_batch("all", number)
            random.shuffle(shared)
            states[writer, number] = STARTED
            freshness.observe(make_batch(writer, number) + shared)
            states[writer, number] = ACKNOWLEDGED
            time.sleep(random.uniform(0, 0.06))

    def read_batches(reader):
        while not stop_flag[0]:
            writer = random.randrange(WRITER_COUNT)
            number = max(np.count_nonzero(states[writer]) - random.choice([1, 2]), 0)
            concepts = freshness.schema.parse(freshness.schema.to_rows(make_batch(writer, number))).get_ids(
                "concept"
            )
            acknowledged = states[writer, number] == ACKNOWLEDGED
            assert len(freshness.history.get_observations(concepts)) in (
                [BATCH_SIZE] if acknowledged else [0, BATCH_SIZE]
            )
            check_counts[reader] += acknowledged
            time.sleep(0.1)

    readers = [fork(read_batches, reader) for reader in range(READER_COUNT)]
    writers = [fork(write_batches, writer) for writer in range(WRITER_COUNT)]
    generator = random.Random(0)
    for kill_count in range(0, KILL_COUNT, KILLS_PER_ROUND):
        wait_until(lambda minimum=kill_count: np.count_nonzero(states == ACKNOWLEDGED) > minimum)
        killed_writers = generator.sample(range(WRITER_COUNT), KILLS_PER_ROUND)
        for killed_writer in killed_writers:
            wait_until(
                lambda batch_states=states[killed_writer]: (
                    batch_states[np.count_nonzero(batch_states) - 1] == STARTED
                )
            )
            time.sleep(generator.uniform(0, 0.002))
            writers[killed_writer].kill()
        for killed_writer in killed_writers:
            writers[killed_writer].join()
            assert writers[killed_writer].exitcode == -signal.SIGKILL
            writers[killed_writer] = fork(write_batches, killed_writer)
    for writer in writers:
        writer.kill()
        writer.join()
        assert writer.exitcode == -signal.SIGKILL
    stop_flag[0] = 1
    assert join_successfully(readers)
    assert check_counts.all()

    stored = Counter(fact["subject"].rpartition(" ")[0] for fact in read_records(make_freshness(database)))
    assert (states == STARTED).sum() > KILL_COUNT / 10  # enough kills interrupted `observe`
    for writer, number in np.argwhere(states):
        expected_counts = [BATCH_SIZE] if states[writer, number] == ACKNOWLEDGED else [0, BATCH_SIZE]
        assert stored[f"{writer} {number}"] in expected_counts


def test_workers_can_create_the_tables_concurrently(database, fork):
    start = multiprocessing.get_context("fork").Barrier(8)

    def run_worker(writer):
        start.wait()
        make_freshness(database).observe(make_batch(writer, 0))

    assert join_successfully([fork(run_worker, writer) for writer in range(8)])
    assert len(read_records(make_freshness(database))) == 8 * BATCH_SIZE


def test_threads_share_one_freshness(optional_database):
    freshness = make_freshness(optional_database)

    def run_worker(number):
        old, new = (fact | {"subject": f"item {number}"} for fact in (OLD, NEW))
        freshness.observe([old, new])
        initial_status = get_status(freshness, old)
        freshness.retract(new)
        return initial_status, get_status(freshness, old)

    with ThreadPoolExecutor(20) as pool:
        assert set(pool.map(run_worker, range(60))) == {("superseded", "current")}
    assert len(read_records(freshness)) == 60


def test_fork_during_concurrent_queries(database, fork):
    freshness, stop = make_freshness(database), threading.Event()
    freshness.observe(NEW)

    def run_queries():
        while not stop.is_set():
            assert get_status(freshness, OLD) == "superseded"

    with ThreadPoolExecutor(2) as pool:
        threads = [pool.submit(run_queries) for _ in range(2)]
        children = [fork(freshness.observe, make_batch(writer, 0)) for writer in range(5)]
        stop.set()
    assert [thread.exception() for thread in threads] == [None, None]
    assert join_successfully(children)
    assert len(read_records(freshness)) == 1 + 5 * BATCH_SIZE


def test_child_forked_during_a_query_can_assess(tmp_path, fork, monkeypatch):
    freshness, entered, forked = make_freshness(tmp_path / "facts.db"), threading.Event(), threading.Event()
    make_sort_keys = timeline._make_sort_keys

    def block_first_call(*columns):
        if not entered.is_set():
            entered.set()
            forked.wait(30)
        return make_sort_keys(*columns)

    monkeypatch.setattr(timeline, "_make_sort_keys", block_first_call)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(get_status, freshness, OLD)
        assert entered.wait(30)
        child = fork(get_status, freshness, OLD)
        forked.set()
    assert join_successfully([child])


def test_child_keeps_its_writes_after_the_parent_disconnects(tmp_path, fork):
    """With an inherited SQLite connection the child holds no lock, and the parent deletes its WAL file."""
    freshness, barrier = make_freshness(tmp_path / "facts.db"), multiprocessing.get_context("fork").Barrier(2)
    freshness.observe(make_batch(0, 0))

    def run_worker():
        freshness.observe(make_batch(1, 0))
        barrier.wait(30)
        barrier.wait(30)
        freshness.observe(make_batch(2, 0))

    child = fork(run_worker)
    barrier.wait(30)
    freshness = None  # closes its connections
    barrier.wait(30)
    assert join_successfully([child])
    assert len(read_records(make_freshness(tmp_path / "facts.db"))) == 3 * BATCH_SIZE
