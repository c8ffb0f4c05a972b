import subprocess
import sys
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from perishable import Freshness, InputError, PerishableWarning, SetupError
from perishable.temporal import TemporalEncoder

NOW = datetime(2026, 9, 1, tzinfo=UTC)
MONTHS = [f"{year}-{month:02}-15" for year in range(2006, 2026) for month in range(1, 13)]


def make_encoder(keys=None, **options):
    return TemporalEncoder(Freshness(clock=lambda: NOW, keys=keys), **options)


def encode_dates(encoder, times, embeddings=None):
    embeddings = np.ones((len(times), 96)) if embeddings is None else embeddings
    return encoder.encode_documents(encoder.parse_times([{"time": time} for time in times]), embeddings)


def rank_documents(stored, question, size_limit=None):
    stored = stored[:, :size_limit] / np.linalg.norm(stored[:, :size_limit], axis=1, keepdims=True)
    return (-stored @ np.array(question[:size_limit])).argsort()


@pytest.mark.parametrize("size_limit", [None, 64, 34, 33])
def test_each_month_finds_its_own_document_at_every_truncation(size_limit):
    stored = encode_dates(make_encoder(), MONTHS)
    for row, month in enumerate(MONTHS):
        question = make_encoder().encode_question(
            f"What was it in {datetime.fromisoformat(month):%B %Y}?", np.ones(96)
        )
        assert rank_documents(stored, question, size_limit)[0] == row


@pytest.mark.parametrize(
    ("words", "first", "last"),
    [
        ("in 2019", "2019", "2020"),
        ("last year", "2025", "2026"),
        ("before 2012", "2010", "2012"),
        ("since 2023", "2023", "2027"),
        ("between 2008 and 2010", "2008", "2011"),
    ],
)
def test_a_period_finds_what_lies_within_it(words, first, last):
    ranking = rank_documents(
        encode_dates(make_encoder(), MONTHS),
        make_encoder().encode_question(f"What was it {words}?", np.ones(96)),
    )
    assert all(first < MONTHS[row] < last for row in ranking[:8])


@pytest.mark.parametrize("seed", range(10))
def test_an_undated_question_ranks_as_the_plain_embedder_would(seed):
    random = np.random.default_rng(seed)
    days = [NOW - timedelta(days=day) for day in random.uniform(-900, 40_000, 40)]
    times = [*days, None, None, "2019", "2019-03", "1850"]
    plain, query = random.normal(size=(len(times), 96)), random.normal(size=96)
    encoder = make_encoder(weight=random.uniform(0.01, 0.9), waves=int(random.integers(2, 40)))
    stored = encode_dates(encoder, times, plain * random.uniform(0.1, 9, (len(times), 1)))
    assert np.allclose(np.linalg.norm(stored, axis=1), 1)
    assert (
        rank_documents(stored, encoder.encode_question("Who runs Vela?", query))
        == rank_documents(plain, query)
    ).all()


def test_dimensions_truncate_the_embedding_and_keep_the_time():
    plain = np.random.default_rng(0).normal(size=(3, 96))
    whole, truncated = (encode_dates(make_encoder(dimensions=size), MONTHS[:3], plain) for size in (None, 48))
    assert truncated.shape == (3, 48)
    assert np.allclose(truncated[:, :33], whole[:, :33])
    assert np.allclose(np.linalg.norm(truncated, axis=1), 1)


def test_a_bare_year_is_the_whole_year():
    stored = encode_dates(make_encoder(), ["2018", "2019", "2020"])
    for month in ("February", "November"):
        assert (
            rank_documents(
                stored, make_encoder().encode_question(f"What was it in {month} 2019?", np.ones(96))
            )[0]
            == 1
        )


def test_dates_are_read_under_the_users_key_in_any_form():
    forms = ["2026-08-31", datetime(2026, 8, 31), "31 Aug 2026", 20260831, 1788134400]
    times = make_encoder({"time": "published"}).parse_times([{"published": form} for form in forms])
    assert times.tolist() == [[1788134400, 0]] * len(forms)


def test_missing_time_key_raises_with_the_available_keys():
    with pytest.raises(InputError, match=r"'published'.*keys="):
        make_encoder().parse_times([{"published": "2026-08-31"}])


def test_an_unreadable_date_is_undated_with_a_warning():
    with pytest.warns(PerishableWarning, match="soon"):
        stored = encode_dates(make_encoder(), ["soon", None, "2020-01-01"])
    assert (stored[0] == stored[1]).all()
    assert (stored[0] != stored[2]).any()


@pytest.mark.parametrize(
    "options",
    [
        {"weight": 0},
        {"weight": 1},
        {"weight": np.nan},
        {"waves": 1},
        {"waves": 2.5},
        {"dimensions": 33},
        {"dimensions": 130},
    ],
)
def test_invalid_option_is_named_in_the_error(options):
    with pytest.raises(InputError, match=next(iter(options))):
        encode_dates(make_encoder(**options), MONTHS)


def test_connection_error_is_not_reported_as_a_size_mismatch():
    def search_index(vector):
        raise ConnectionError

    with pytest.raises(ConnectionError):
        make_encoder().check_index(search_index, [1.0] * 96)


def test_index_of_another_size_raises():
    with pytest.raises(SetupError, match="129: 33 for time and 96 for the text"):
        make_encoder().check_index(lambda vector: np.ones(50) @ vector, [1.0] * 96)


def test_using_a_projection_loads_no_torch():
    script = (
        "import sys, numpy as np, perishable, perishable.temporal as t;"
        "p = t.Projection(np.ones((4, 16)), np.ones((32, 4)));"
        "t.TemporalEncoder(perishable.Freshness(), projection=p).encode_question('Who won in 2019?', [1, 2]);"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
