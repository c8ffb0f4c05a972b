"""The assessor: settings, history, model and clock, and the assessment of facts against them."""

import operator
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timedelta, tzinfo
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from perishable.curves import Curve, to_curve
from perishable.errors import InputError, PerishableWarning, SetupError
from perishable.evidence.assessment import Assessment, build_state
from perishable.evidence.candidates import Candidates, Records, TextGetter
from perishable.evidence.documents import DocumentStage
from perishable.evidence.index import StateIndex
from perishable.evidence.rates import CurveSelector, assign_text_curves, format_unrated_hint
from perishable.evidence.record import Evidence
from perishable.evidence.settings import (
    DEFAULT_THRESHOLD,
    Settings,
    Threshold,
    Thresholds,
    to_flags,
    to_names,
    to_timezone,
    validate_types,
)
from perishable.evidence.stages import run_passage_stages
from perishable.evidence.state import NOT_RATED, FactState, pack_states
from perishable.evidence.supersession import ChangeLog, compute_supersession
from perishable.facts.arrays import Floats, Ints, get_distinct_ids, make_filled_array
from perishable.facts.parsing import require_single_tenant
from perishable.facts.rows import MappingRows, Rows, parse_time_column
from perishable.facts.schema import FactsLike, Schema
from perishable.facts.table import FactTable
from perishable.facts.timestamps import DAY, TimeParser, get_utc_now
from perishable.facts.values import Scalar, normalize_name
from perishable.history.memory import History, MemoryHistory
from perishable.survival.demand import DemandCounter
from perishable.survival.methods import Inference
from perishable.survival.passages import PassageModel
from perishable.text.note_rates import NoteRates
from perishable.text.passages import PassageQuery, PassageStage
from perishable.text.stage import TextStage

if TYPE_CHECKING:
    from perishable.history.sql import Location
    from perishable.survival import ShelfLifeModel
    from perishable.text import TextModel

DATABASE_TIMEOUT = 15.0
CLOCK_SKEW = DAY
_MAX_WARNINGS = 1_000
MIN_EAGER_ROWS = 1_000  # the states of a smaller change to the history are built by the next query


class Assessor:
    """Assesses facts against settings, a history and a model. `Freshness` documents the constructor."""

    def __init__(
        self,
        half_lives: Mapping[str, timedelta | Curve | None] | None = None,
        *,
        default_half_life: timedelta | Curve | None = None,
        threshold: Threshold = DEFAULT_THRESHOLD,
        multi_valued: str | Iterable[str] | Mapping[str, bool] = (),
        tolerances: Mapping[str, float] | None = None,
        keys: Mapping[str, str | Sequence[str]] | None = None,
        scope: str | Iterable[str] | None = None,
        levels: str | Iterable[str] = "context",
        document: str | None = None,
        zone: str | tzinfo = "UTC",
        day_first: bool | None = None,
        undated_age: timedelta = timedelta(days=3652),
        text: TextModel | None = None,
        clock: Callable[[], datetime] = get_utc_now,
        database: Location | None = None,
        database_timeout: float = DATABASE_TIMEOUT,
    ) -> None:
        validate_types(
            half_lives=(half_lives, Mapping, "{'price': timedelta(days=7)}"),
            multi_valued=(multi_valued, Iterable, "['allergy']"),
            tolerances=(tolerances, Mapping, "{'weight': 0.5}"),
            keys=(keys, Mapping, "{'time': 'published'}"),
            scope=(scope, Iterable, "'tenant'"),
            levels=(levels, Iterable, "['region', 'site']"),
            document=(document, str, "'url'"),
            day_first=(day_first, bool, "True"),
            clock=(clock, Callable, "lambda: datetime(2026, 9, 1)"),
        )
        time_parser = TimeParser(to_timezone(zone), day_first)
        self.schema = Schema(
            dict(keys or {}), to_names(scope), to_names(levels), document, time_parser, scope is None
        )
        self.settings = Settings(
            self.schema,
            {
                normalize_name(key): to_curve(half_life, f"half_lives[{key!r}]")
                for key, half_life in (half_lives or {}).items()
            },
            None if default_half_life is None else to_curve(default_half_life, "default_half_life"),
            Thresholds(threshold),
            to_flags(multi_valued),
            {normalize_name(name): tolerance for name, tolerance in (tolerances or {}).items()},
            undated_age,
        )
        self.text, self.clock = text, clock
        self.history: History = MemoryHistory()
        if database is not None:
            from perishable.history.sql import DatabaseHistory

            self.history = DatabaseHistory(database, self.schema, database_timeout, create=True)
        self.complete_until: float | None = None
        self.logged: Ints | None = None  # the concepts that `complete_until` covers, if not the whole history
        self.note_rates = NoteRates()
        self.inference = Inference()
        self.passage_model = PassageModel()
        self.demand = DemandCounter()
        self._curve_selector = CurveSelector(self.settings.curves, self.settings.default_curve)
        self._warned_predicates: set[str] = set()
        self._index: tuple[tuple[object, ...], StateIndex] | None = None  # with what its states depend on
        self.set_model(None)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_index": None}

    def observe(self, facts: FactsLike) -> None:
        """Add observations to the history, in any order and without a refit. Repeating one has no effect.

        Args:
            facts: A mapping, an iterable of mappings, a DataFrame or a file's path.
        """
        rows = self.schema.to_rows(facts)
        self.insert_observations(self.schema.parse_history(rows), rows)
        self.update_index(MIN_EAGER_ROWS)

    def insert_observations(self, facts: FactTable, rows: Rows) -> None:
        """Add `facts`, which were parsed from `rows`, to the history."""
        if not len(facts):
            return
        facts = self.schema.select_observations(facts, rows)
        if "unscoped_tenant" in facts.ids:
            require_single_tenant(facts, self._get_observations(facts))
        self.history.add(facts)

    def retract(self, facts: FactsLike) -> int:
        """Remove wrong observations, which restores the values that they superseded. Return their number.

        Each is matched by its concept, time and value, and by its `until` and `reliability` if it has them.
        """
        retracted = self.schema.parse_history(self.schema.to_rows(facts))
        if not retracted.get_ids("concept").all():
            raise InputError("To retract a fact, pass its subject, predicate, time, and value or text.")
        count = self.history.retract(retracted)
        self.update_index(MIN_EAGER_ROWS)
        return count

    def assess(self, facts: FactsLike, at: Any = None) -> list[Evidence]:
        """Return one `Evidence` per fact, assessed against the history and the other facts.

        Nothing is added to the history.

        Args:
            facts: A mapping, an iterable of mappings, a DataFrame or a file's path.
            at: One time, or one per fact. The default is the clock's time.
        """
        rows, now = self.schema.to_rows(facts), self.get_now()
        if not len(rows):
            return []
        records, candidates = list(map(dict, rows.to_records())), None  # a copy, since evidence is lazy
        if _is_one_time(at):
            candidates = self.find_candidates(records, float(self._parse_at(at, 1, now)), now)
        candidates = candidates or self.to_candidates(self._assess_rows(rows, at, now), records, now)
        return candidates.list_evidence()

    def validity(self, facts: FactsLike, at: Any = None) -> Floats:
        """Return an array of S(age) * reliability, where S is each fact's survival curve. See `assess`."""
        rows = self.schema.to_rows(facts)
        return self._assess_rows(rows, at, self.get_now()).validity if len(rows) else np.zeros(0)

    def forecast(self, facts: FactsLike, at: Any = None) -> Floats:
        """Return the probability that a new observation of each fact has the same value. See `assess`.

        It is S + (1 - S) * r, where r is the probability that a value which changed has come back.
        """
        rows = self.schema.to_rows(facts)
        return self._assess_rows(rows, at, self.get_now()).forecast if len(rows) else np.zeros(0)

    def get_fitted_model(self) -> ShelfLifeModel:
        if self.model is None:
            raise SetupError("This requires a fitted model. Create one with Freshness.fit(history).")
        return self.model

    def set_model(self, model: ShelfLifeModel | None) -> None:
        self.model = model
        self._rules = model.rules.merge(self.settings.rules) if model else self.settings.rules

    def get_now(self) -> float:
        """Return the clock's time as a POSIX timestamp."""
        if self.clock is get_utc_now:
            return get_utc_now().timestamp()
        return self.schema.time_parser.parse_instant(self.clock(), "clock()")

    def get_passage_stages(self) -> list[PassageStage]:
        """Return the stages that assess unkeyed text, in the order in which they run."""
        documents = DocumentStage(
            self.history,
            self.passage_model,
            self.schema.document,
            self.complete_until,
            self.logged,
            TextStage(self.text, self.note_rates) if self.text else None,
        )
        return [documents]

    def assess_records(self, records: Records, at: float, now: float, question: str | None) -> list[Evidence]:
        """Like `assess`, for the hits of a `question`, under the standard field names. All may be undated."""
        facts = self.schema.parse(MappingRows(records, range(len(records)), "hit"))
        query = PassageQuery(facts, question, now, self.schema.time_parser)
        assessment = self.assess_table(facts, at, now, query=query, records=records)
        return self.to_candidates(assessment, records, now).list_evidence()

    def assess_table(
        self,
        facts: FactTable,
        at: Floats | float,
        now: float,
        *,
        known_until: Floats | None = None,
        query: PassageQuery | None = None,
        records: Records | None = None,
        relevance: Sequence[float] | None = None,
    ) -> Assessment:
        """Assess parsed `facts`. An `at` equal to `now` means the present, which allows for clock skew.

        Args:
            known_until: For each fact, the time after which observations are ignored, as in a backtest.
            query, records, relevance: Passed on to the passage stages.
        """
        at = make_filled_array(len(facts), at)
        cutoff = at if known_until is None else known_until
        horizon = cutoff + CLOCK_SKEW * (at == now)
        query = query or PassageQuery(facts, None, now, self.schema.time_parser)
        keyed = self._detach_documents(facts)
        known = self._get_observations(keyed)
        if "unscoped_tenant" in facts.ids:
            require_single_tenant(facts, known)
        state = self._build_state(keyed, known, at, cutoff, horizon, query)
        state = state._replace(concept=facts.ids["concept"])
        links = run_passage_stages(self.get_passage_stages(), query, state, horizon, records, relevance)
        if (is_unrated := state.status == NOT_RATED).any():
            if links:
                is_unrated[[row for row, passage in links.passages.items() if passage.set_curve]] = False
            for predicate in set(facts.get_scalars("predicate")[is_unrated]):
                self._warn_unrated(predicate)
        return Assessment(facts, state, links)

    def to_candidates(
        self, assessment: Assessment, records: Records, now: float, get_text: TextGetter | None = None
    ) -> Candidates:
        """Return the rows of `assessment`, whose facts were parsed from `records`."""
        states, is_live = pack_states(assessment.state), self.clock is get_utc_now
        return Candidates(self.schema, states, records, now, is_live, get_text, assessment.links)

    def find_candidates(
        self, records: Records, at: float, now: float, get_text: TextGetter | None = None
    ) -> Candidates | None:
        """Return `records` with their precomputed states, or None unless the history holds them all."""
        index = self.update_index()
        found = index.find_states(records, get_text, at) if index else None
        return found and Candidates(self.schema, *found, now, self.clock is get_utc_now, get_text)

    def update_index(self, min_row_count: int = 0) -> StateIndex | None:
        """Bring the precomputed states up to date, unless fewer than `min_row_count` rows have changed.

        A database has no index, because each query must see the writes of other processes.
        """
        runs = self.history.runs if isinstance(self.history, MemoryHistory) else ()
        inputs = self.model, self.complete_until, self.logged
        old_inputs, index = self._index or (inputs, None)
        if not runs or not all(map(operator.is_, inputs, old_inputs, strict=True)):
            self._index = index = None
        if not runs or (index and index.runs is runs):
            return index
        indexed = set(map(id, index.runs if index else ()))
        if max((len(run) for run in runs if id(run) not in indexed), default=0) < min_row_count:
            return None
        index = StateIndex(self.schema, runs, self._build_history_state, index)
        self._index = inputs, index
        return index

    def _build_history_state(self, facts: FactTable, at: Floats) -> FactState:
        at = at if self.complete_until is None else np.maximum(at, self.complete_until)
        return self._build_state(facts, facts, at, at, at, None)

    def _build_state(
        self,
        facts: FactTable,
        known: FactTable,
        at: Floats,
        cutoff: Floats,
        horizon: Floats,
        query: PassageQuery | None,
    ) -> FactState:
        log = None if self.complete_until is None else ChangeLog(self.complete_until, self.logged)
        supersession = compute_supersession(facts, known, self._rules, at, cutoff, log)
        rates = self._curve_selector.select_curves(facts, supersession, self.model)
        if self.text and query:
            estimate = partial(self.note_rates.estimate_half_life, self.text, question=query.question)
            assign_text_curves(facts, rates, estimate)
        return build_state(self.settings, facts, supersession, rates, at, horizon)

    def _detach_documents(self, facts: FactTable) -> FactTable:
        """Clear the concepts of chunks, which a stage assesses, unless a format 1 model rates them."""
        if not self.schema.document or (self.model and self.model.is_known(np.zeros(1, np.int64))[0]):
            return facts
        is_chunk = (facts.get_ids("predicate") == 0) & (facts.get_ids(self.schema.document) != 0)
        return replace(facts, ids=facts.ids | {"concept": facts.ids["concept"] * ~is_chunk})

    def _get_observations(self, facts: FactTable) -> FactTable:
        return self.history.get_observations(get_distinct_ids(facts.get_ids("concept")))

    def _assess_rows(self, rows: Rows, at: Any, now: float) -> Assessment:
        facts = self.schema.parse(rows)
        if np.isnan(facts.get_numbers("time")).all():
            raise self.schema.make_undated_error(rows)
        if facts.get_ids("concept").any():
            self.schema.require_scope(rows)
        has_passages = "text" in facts.scalars and not facts.get_ids("predicate").all()
        records = rows.to_records() if has_passages else None
        return self.assess_table(facts, self._parse_at(at, len(rows), now), now, records=records)

    def _parse_at(self, at: Any, fact_count: int, now: float) -> Floats | float:
        time_parser = self.schema.time_parser
        if _is_one_time(at):
            return now if at is None else time_parser.parse_instant(at, "at")
        if len(at) != fact_count:
            raise InputError(
                f"at has {len(at)} times for {fact_count} facts. Pass one time, or one per fact.", "at"
            )
        starts, spans, errors = parse_time_column(at, time_parser)
        for index in np.flatnonzero(np.isnan(starts))[:1].tolist():
            hint = errors.get(index, "it is empty")
            raise InputError(f"at[{index}]={list(at)[index]!r} is not a time: {hint}.", "at")
        return starts + spans

    def _warn_unrated(self, predicate: Scalar) -> None:
        name = normalize_name(predicate)
        if name not in self._warned_predicates and len(self._warned_predicates) < _MAX_WARNINGS:
            self._warned_predicates.add(name)
            warnings.warn(format_unrated_hint(predicate), PerishableWarning, stacklevel=2)


def _is_one_time(at: Any) -> bool:
    return isinstance(at, str) or not hasattr(at, "__len__")
