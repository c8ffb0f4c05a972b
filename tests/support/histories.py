"""Small histories, and helpers that inspect them."""

from datetime import UTC, datetime, timedelta

import numpy as np
import pandas as pd
from sqlalchemy import NullPool, create_engine, text

from perishable import Freshness


def get_now():
    return datetime(2026, 9, 1, tzinfo=UTC)


def make_freshness(database=None, **options):
    return Freshness(default_half_life=timedelta(days=365), clock=get_now, database=database, **options)


def make_price(value, time, subject="Vela", **fields):
    return {"subject": subject, "predicate": "price", "value": value, "time": time, **fields}


OLD, NEW = make_price(10, "2026-06-01"), make_price(12, "2026-08-25")


def get_status(freshness, fact):
    return freshness.assess(fact)[0].status


def get_statuses(facts, **options):
    return [evidence.status for evidence in make_freshness(**options).assess(facts)]


def read_records(freshness):
    return freshness.history.read_all().to_records()


def make_catalogue(subject_count=40, observation_count=12):
    """Return a history with enough observations and changes for a fit."""
    random = np.random.default_rng(0)
    return pd.DataFrame(
        make_price(
            int(value), get_now() - timedelta(days=10 * (observation_count - index)), f"item {subject}"
        )
        for subject in range(subject_count)
        for index, value in enumerate((random.random(observation_count) < 0.3).cumsum())
    )


def execute_sql(url, *statements):
    """Execute `statements` on a separate connection, and return the rows of the last."""
    with create_engine(url, poolclass=NullPool).begin() as connection:
        for statement in statements:
            result = connection.execute(text(statement))
        return result.all() if result.returns_rows else None
