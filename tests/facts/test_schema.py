"""Mapping of the user's keys to fields, and validation of cells and options."""

from datetime import timedelta

import pandas as pd
import pytest

from perishable import Freshness, InputError
from support.histories import NEW, OLD, get_now, get_statuses, make_freshness, read_records

PRICE = {"product": "Vela", "predicate": "price", "value": 9, "time": "2026-08-25"}
for_each_container = pytest.mark.parametrize("convert", [list, pd.DataFrame])


def get_dates(facts, **options):
    evidence = make_freshness(**options).assess(facts)
    return [item.confirmed and str(item.confirmed.date()) for item in evidence]


def test_keys_and_predicates_ignore_case_and_spacing():
    new = {" Subject": "Vela", "PREDICATE": " Price", "Value": 12, "Time": "2026-08-31"}
    assert get_statuses([OLD, new])[0] == "superseded"


@pytest.mark.parametrize("key", ["Checked On", "checkedOn", "CHECKED-ON"])
def test_key_matches_any_word_separator(key):
    assert get_dates({key: "2026-08-25"}, keys={"time": "checked_on"}) == ["2026-08-25"]


@for_each_container
def test_first_filled_key_of_several_is_used(convert):
    rows = [
        {"edited": "2026-08-03", "published": "2026-08-01"},
        {"edited": "", "published": "2026-08-01"},
        {"edited": None, "published": "2026-08-01"},
        {"published": "2026-08-02"},
    ]
    dates = get_dates(convert(rows), keys={"time": ["edited", "published"]})
    assert dates == ["2026-08-03", "2026-08-01", "2026-08-01", "2026-08-02"]


def test_several_keys_are_saved(tmp_path):
    make_freshness(keys={"subject": ("sku", "product")}).save(tmp_path / "model.npz")
    assert Freshness.load(tmp_path / "model.npz").assess([OLD, PRICE])[0].status == "superseded"


@for_each_container
@pytest.mark.parametrize(
    "key",
    ["last_modified", "lastmod", "moddate", "when", "modified at", "lastModifiedDateTime", "updated_at"],
)
def test_loader_date_is_preferred_to_creation_time_and_mtime(key, convert):
    row = {"creationdate": "2020-01-01", "last_modified_date": "2026-08-31", key: "2026-08-25"}
    assert get_dates(convert([row])) == ["2026-08-25"]


@pytest.mark.parametrize("key", ["date", "Date", "updated", "modifiedTime", "publish_date", "created"])
def test_common_date_key_needs_no_configuration(key):
    assert get_dates([{key: "2026-08-25"}]) == ["2026-08-25"]


@pytest.mark.parametrize(
    ("metadata", "expected"),
    [
        ({"is_deleted": True}, "expired"),
        ({"isDeleted": False}, "current"),
        ({"deleted_at": "2026-08-30T10:00:00Z"}, "expired"),
        ({"deleted_at": None}, "current"),
        ({"deleted_at": "0001-01-01T00:00:00Z"}, "current"),
        ({"deleted_at": "0000-00-00 00:00:00"}, "current"),
        ({"deleted_at": "1970-01-01T00:00:00Z"}, "current"),
        ({"deleted_at": -1}, "current"),
        ({"deleted_at": "9999-12-31"}, "current"),
    ],
)
def test_soft_deleted_fact_is_expired(metadata, expected):
    assert get_statuses([NEW | metadata]) == [expected]


def test_fact_holds_until_its_deletion_time():
    [evidence] = make_freshness().assess(NEW | {"deleted_at": "2026-08-30T10:00:00Z"}, at="2026-08-29")
    assert (evidence.status, evidence.until.day) == ("current", 30)


def test_ambiguous_date_key_does_not_replace_the_modification_time():
    assert get_dates([{"date": "2027-06-01", "last_modified_date": "2026-08-25"}]) == ["2026-08-25"]


@pytest.mark.parametrize("raw", ["active", "nein", "not deleted"])
def test_unknown_deleted_flag_raises(raw):
    with pytest.raises(InputError, match=f"deleted={raw!r}: give true, false or a time"):
        get_statuses([NEW | {"deleted": raw}])


@for_each_container
def test_loader_date_never_replaces_a_configured_key(convert):
    rows = [
        {"published": "2026-08-01", "last_modified_date": "2026-08-31"},
        {"last_modified_date": "2026-08-31"},
    ]
    assert get_dates(convert(rows), keys={"time": "published"}) == ["2026-08-01", None]


def test_chosen_loader_keys_are_logged_once(caplog):
    freshness, row = make_freshness(), {"moddate": "2026-08-25", "file_name": "a.pdf", "file_path": "/a.pdf"}
    assert freshness.assess([row, row | {"page": 2}])[0].fact["source"] == "/a.pdf"
    freshness.assess(row)
    assert [message.partition(".")[0] for message in caplog.messages] == [
        "Reading the time from 'moddate'",
        "Reading the source from 'file_path'",
    ]


@pytest.mark.parametrize("key", ["source", "file_path"])
def test_source_can_identify_a_document(key):
    chunks = [{key: "terms.md", "time": fact["time"], "text": f"{fact['value']} days"} for fact in (OLD, NEW)]
    assert get_statuses(chunks, document="source") == ["superseded", "current"]


def test_document_key_is_required_until_a_chunk_has_had_it():
    freshness, note = (
        make_freshness(document="url"),
        {"source": "chat", "time": "2026-08-25", "text": "Hello."},
    )
    with pytest.raises(InputError, match=r"document is 'url', but the keys are 'source', 'text'") as raised:
        freshness.assess(note)
    assert raised.value.parameter == "document"
    freshness.assess(OLD)
    freshness.assess(note | {"url": "terms"})
    assert freshness.assess(note)[0].status == "current"


@pytest.mark.parametrize(
    ("raw", "expected"),
    [
        (True, True),
        ("Yes", True),
        (1, True),
        ("2001-08-30", True),
        (False, None),
        ("FALSE", None),
        (0.0, None),
    ],
)
def test_deleted_flag_is_parsed(raw, expected):
    freshness = make_freshness()
    freshness.observe(OLD | {"deleted": raw})
    assert read_records(freshness)[0].get("deleted") is expected


@pytest.mark.parametrize(
    ("options", "fields", "expected_key"),
    [
        ({"keys": {"subject": "products"}}, {}, "product"),
        ({"keys": {"until": "valid_untill"}}, {"validUntil": "2026-08-26"}, "validUntil"),
        ({"keys": {"reliability": "confidense"}}, {"Confidence": 0.1}, "Confidence"),
        ({"document": "doc_id"}, {"doc_ids": "a"}, "doc_ids"),
    ],
)
def test_misspelled_key_is_rejected_with_the_closest_key(options, fields, expected_key):
    with pytest.raises(InputError, match=f"the facts have '{expected_key}'") as raised:
        get_statuses(PRICE | fields, **options)
    assert [raised.value.parameter] == list(options)


@pytest.mark.parametrize(("key", "other_key"), [("end_date", "send_date"), ("deadline1", "deadline2")])
def test_unrelated_similar_key_is_no_misspelling(key, other_key):
    assert get_statuses(PRICE | {other_key: "2020-01-01"}, keys={"until": key}) == ["current"]


@pytest.mark.parametrize(
    ("key", "value"),
    [("reliability", 7), ("reliability", "high"), ("until", "later"), ("verified_at", "yes")],
)
def test_invalid_cell_error_names_the_fact_key_and_value(key, value):
    with pytest.raises(InputError, match=f"fact 2: cannot read {key}={value!r}"):
        get_statuses([{"time": 2020}, {"time": 2020, key: value}])


@pytest.mark.parametrize(
    "options",
    [
        {"half_lives": {"price": 7}},
        {"half_lives": {"price": timedelta(0)}},
        {"half_lives": timedelta(7)},
        {"threshold": 50},
        {"threshold": float("nan")},
        {"keys": {"published": "time"}},
        {"keys": {"time": []}},
        {"keys": {"time": 7}},
        {"zone": "Mars"},
        {"multi_valued": True},
        {"day_first": "no"},
        {"clock": get_now()},
        {"tolerances": {"price": -1}},
    ],
)
def test_invalid_option_is_named_in_the_error(options):
    with pytest.raises(InputError, match=next(iter(options))):
        Freshness(**options)


def test_input_frame_is_not_modified():
    frame = pd.DataFrame({"Who": ["a"], "predicate": ["b"], "value": [1], "Seen": ["2026-01-01"]})
    original = frame.copy()
    make_freshness(keys={"subject": "who", "time": "seen"}).observe(frame)
    pd.testing.assert_frame_equal(frame, original)
