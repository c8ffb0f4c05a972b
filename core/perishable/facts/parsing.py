"""Conversion of rows to a `FactTable`: timestamps to seconds, labels to ids, and ids to concepts."""

import math
import re
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from perishable.errors import InputError
from perishable.facts.arrays import Bools, Ints, mark_run_starts
from perishable.facts.fields import FieldMap
from perishable.facts.rows import MappingRows, Rows, parse_time_column
from perishable.facts.table import FactTable
from perishable.facts.timestamps import DAY
from perishable.facts.values import (
    TOMBSTONE_ID,
    Scalar,
    combine_ids,
    encode_value,
    hash_name,
    normalize_name,
    normalize_subject,
    parse_number,
    to_name,
    to_words,
)

_VERSION_PREDICATE = re.compile(r"\b(version|ver|release|revision|firmware|build)s?\b")
_FALSE_NAMES = frozenset(
    ["", "false", "f", "no", "n", "0", "0.0", "none", "null", "nat", "never", "n/a", "-"]
)
_TRUE_NAMES = frozenset(["true", "t", "yes", "y", "1", "1.0", "x", "deleted"])


def parse_facts(fields: FieldMap, rows: Rows) -> tuple[FactTable, dict[int, str]]:
    """Return the facts, and a hint for each row whose `time` is invalid. Other invalid cells raise."""
    facts, names = FactTable(len(rows)), rows.names
    time_errors: dict[int, str] = {}
    if "time" in names:
        times = rows.get_column("time")
        facts.numbers["time"], spans, time_errors = parse_time_column(times, fields.time_parser)
        if np.count_nonzero(spans):
            facts.numbers["span"] = spans
    for name in ("until", "verified_at"):
        if name in names:
            _parse_event_time(fields, rows, name, facts)
    if "reliability" in names:
        _parse_reliability(fields, rows, facts)
    for name in dict.fromkeys((*fields.identity, *fields.levels, "value", "text", "source")):
        if name in names:
            _parse_labels(fields, rows, name, facts)
    if "deleted" in names:
        _parse_deletions(fields, rows, facts)
    _assign_concepts(fields, facts)
    if tenant_keys := fields.find_tenant_keys(names):
        _assign_tenants(rows, tenant_keys, facts)
    return facts, time_errors


def recompute_ids(fields: FieldMap, facts: FactTable) -> FactTable:
    """Return `facts` with the ids that the current normalization gives their scalars."""
    labels = {name: facts.get_scalars(name) for name in (*fields.identity, *fields.levels, "value", "text")}
    rows = MappingRows(FactTable(len(facts), scalars=labels).to_records(), range(len(facts)), "fact")
    return replace(facts, ids=parse_facts(replace(fields, detect_tenants=False), rows)[0].ids)


def hash_names(names: Iterable[str]) -> Ints:
    return np.fromiter(map(hash_name, names), np.int64)


def compute_document_concepts(scope_ids: Ints, names: Iterable[Scalar]) -> Ints:
    """Return the concept id of each named document within its scope, or 0 where the name is missing."""
    document_ids = hash_names(map(to_name, names))
    return combine_ids(combine_ids(scope_ids, document_ids), np.zeros_like(scope_ids)) * (document_ids != 0)


def assign_source_concepts(fields: FieldMap, facts: FactTable) -> None:
    """Give each unkeyed deletion or verification the concept that `document="source"` would give it."""
    rows = np.flatnonzero(_mark_events(facts) & (facts.get_ids("concept") == 0))
    if len(rows) and not fields.document:
        scope_ids, sources = facts.get_ids("scope")[rows], facts.get_scalars("source")[rows]
        facts.ids["concept"][rows] = compute_document_concepts(scope_ids, sources)
        source_ids = hash_names(map(to_name, sources))
        facts.ids["subject"][rows] = combine_ids(scope_ids * bool(fields.scope), source_ids)


def require_single_tenant(facts: FactTable, known: FactTable) -> None:
    """Raise `InputError` if a concept has two tenants among `facts` and the history's rows in `known`."""
    concepts = np.append(facts.get_ids("concept"), known.get_ids("concept"))
    tenants = np.append(facts.get_ids("unscoped_tenant"), known.get_ids("unscoped_tenant"))
    rows = np.flatnonzero((concepts != 0) & (tenants != 0))
    rows = rows[concepts[rows].argsort()]
    if (mark_run_starts(tenants[rows]) > mark_run_starts(concepts[rows])).any():
        keys = list(FieldMap().find_tenant_keys(facts.scalars))
        raise InputError(
            f"Versions of one fact differ in {' or '.join(map(repr, keys))}, and scope is not set. Pass "
            f"scope={keys!r} to keep them apart, or scope=() to let them confirm and supersede each other.",
            "scope",
        )


def _parse_event_time(fields: FieldMap, rows: Rows, name: str, facts: FactTable) -> None:
    """Parse `until`, where a bare year or month means its end, or `verified_at`, where it means its start."""
    starts, spans, errors = parse_time_column(column := rows.get_column(name), fields.time_parser)
    if errors and rows.has_column("time"):
        time_parser = fields.time_parser.infer_day_order([*column, *rows.get_column("time")])
        starts, spans, errors = parse_time_column(column, time_parser)
    for row, hint in errors.items():
        raise fields.make_cell_error(rows, row, name, hint)
    facts.numbers[name] = np.fmin(starts + spans, np.inf) if name == "until" else starts


def _parse_deletions(fields: FieldMap, rows: Rows, facts: FactTable) -> None:
    """Parse `deleted`, a flag or a time. A time after the fact's own is its `until`."""
    scalars, codes = rows.factorize("deleted")
    names = list(map(normalize_name, scalars))
    is_true = np.array([name in _TRUE_NAMES for name in names], bool)
    is_flag = is_true | np.array([name in _FALSE_NAMES for name in names], bool)
    is_numeric = np.array([any(map(str.isdigit, name)) for name in names])
    for row in np.flatnonzero(~(is_flag | is_numeric)[codes])[:1].tolist():
        raise fields.make_cell_error(rows, row, "deleted", "give true, false or a time")
    cells = [None if flag else scalar for scalar, flag in zip(scalars, is_flag, strict=True)]
    times = fields.time_parser.parse_column(cells)[0][codes]
    is_dated = times > DAY  # databases write 0, -1, year 0, year 1 or the epoch for "never"
    is_later = is_dated & (times > facts.get_numbers("time"))
    facts.numbers["deleted"] = (is_true[codes] | (is_dated & ~is_later)).astype(float)
    if is_later.any():
        facts.numbers["until"] = np.fmin(facts.get_numbers("until"), np.where(is_later, times, np.inf))


def _parse_reliability(fields: FieldMap, rows: Rows, facts: FactTable) -> None:
    scalars, codes = rows.factorize("reliability")
    reliability = facts.numbers["reliability"] = np.array(list(map(_parse_fraction, scalars)))[codes]
    for row in np.flatnonzero(~((reliability >= 0) & (reliability <= 1)))[:1].tolist():
        raise fields.make_cell_error(rows, row, "reliability", "give a number from 0 to 1")


def _parse_fraction(scalar: Scalar) -> float:
    text = normalize_name(scalar) or "1"
    number = parse_number(text.removesuffix("%").strip())
    return math.nan if number is None else float(number) / (100 if text.endswith("%") else 1)


def _parse_labels(fields: FieldMap, rows: Rows, name: str, facts: FactTable) -> None:
    scalars, codes = rows.factorize(name)
    facts.scalars[name] = np.array(scalars, object)[codes]
    if name == "value":
        _encode_values(scalars, codes, facts)
    elif name == "text":
        texts = list(map(to_name, scalars))
        facts.ids["exact_text"] = hash_names(texts)[codes]
        if not (has_value := facts.get_ids("value") != 0).all():
            facts.ids[name] = hash_names(map(str.casefold, texts))[codes] * ~has_value
    elif name == "subject":
        facts.ids[name] = hash_names(map(normalize_subject, scalars))[codes]
    elif name == "predicate" or name in fields.identity or name in fields.levels:
        is_case_sensitive = name in fields.identity and name != "predicate"
        facts.ids[name] = hash_names(map(to_name if is_case_sensitive else normalize_name, scalars))[codes]


def _encode_values(scalars: list[Scalar], codes: Ints, facts: FactTable) -> None:
    value_ids, exact_ids, numbers = zip(*map(encode_value, scalars), strict=True)
    facts.ids["value"] = np.array(value_ids, np.int64)[codes]
    if not all(map(math.isnan, numbers)):
        facts.numbers["number"] = np.array(numbers)[codes]
    if any(exact_ids):
        facts.ids["exact_value"] = np.array(exact_ids, np.int64)[codes]
    if "exact_value" in facts.ids and "number" in facts.numbers:
        # A price of 3.10 equals 3.1, but version 3.10 is text.
        rows = np.flatnonzero((facts.ids["exact_value"] != 0) & ~np.isnan(facts.numbers["number"]))
        predicates = facts.get_scalars("predicate")[rows].tolist()
        versions = {name for name in set(predicates) if _VERSION_PREDICATE.search(to_words(name))}
        rows = rows[[name in versions for name in predicates]]
        facts.ids["value"][rows], facts.numbers["number"][rows] = facts.ids["exact_value"][rows], np.nan


def _mark_events(facts: FactTable) -> Bools:
    return np.logical_or(facts.get_numbers("deleted"), ~np.isnan(facts.get_numbers("verified_at")))


def _assign_concepts(fields: FieldMap, facts: FactTable) -> None:
    ids = facts.ids
    if "deleted" in facts.numbers:
        is_tombstone = (facts.numbers["deleted"] != 0) & (facts.get_value_ids() == 0)
        ids["value"] = np.where(is_tombstone, TOMBSTONE_ID, facts.get_ids("value"))
    subjects, predicates = facts.get_ids("subject"), facts.get_ids("predicate")
    has_concept, has_content = np.logical_and(subjects, predicates), facts.get_value_ids() != 0
    if fields.document in ids:
        is_revision = ~has_concept & (ids[fields.document] != 0)
        subjects = np.where(is_revision, ids[fields.document], subjects)
        has_concept |= is_revision
        has_content |= is_revision & _mark_events(facts)
    if fields.scope:
        ids["scope"] = np.zeros(len(facts), np.int64)
        for key in fields.scope:
            ids["scope"] = combine_ids(ids["scope"], facts.get_ids(key))
        subjects = combine_ids(ids["scope"], subjects) * (subjects != 0)
    ids["subject"] = subjects
    ids["concept"] = combine_ids(subjects, predicates) * (has_concept & has_content)


def _assign_tenants(rows: Rows, keys: Iterable[str], facts: FactTable) -> None:
    """Record the conventional tenant keys, and use them as the scope of facts that have no concept."""
    tenants = np.zeros(len(facts), np.int64)
    for key in keys:
        scalars, codes = rows.factorize(key)
        facts.scalars[key] = np.array(scalars, object)[codes]
        key_ids = hash_names(map(to_name, scalars))[codes]
        tenants = np.where(key_ids, combine_ids(tenants, key_ids), tenants)
    facts.ids["unscoped_tenant"], facts.ids["scope"] = tenants, tenants * (facts.ids["concept"] == 0)
