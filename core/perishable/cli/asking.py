"""`perishable ask`: from a file or a directory to evidence and a verdict."""

from functools import partial
from pathlib import Path
from typing import Any

from perishable.cli.cache import Cache
from perishable.cli.corpus import Corpus
from perishable.cli.notes import read_notes
from perishable.cli.options import Settings, require_predicates
from perishable.embedders import embed_normalized, local_embedder
from perishable.errors import InputError
from perishable.evidence.record import Evidence
from perishable.evidence.revisions import drop_old_revisions
from perishable.facts.schema import Schema
from perishable.facts.table import FactTable
from perishable.facts.timestamps import DAY
from perishable.freshness import Freshness
from perishable.guard.verdict import Verdict
from perishable.history.files import is_document_directory
from perishable.inference.training import parse_log_end
from perishable.text import TextModel

MAX_ROW_COUNT = 500_000


def answer_question(
    source: Path, question: str, k: int, as_of: str | None, settings: Settings
) -> tuple[list[Evidence], Verdict]:
    """Return the `k` best hits in `source`, and the verdict on answering with the first."""
    if not question.strip():
        raise InputError("The question is empty.")
    complete_until = settings.pop("complete_until", None)
    unfitted, cache = Freshness(**settings), Cache(source)
    # Invalid dates are rejected before the slow embedding.
    at = unfitted.get_now() + DAY if as_of is None else unfitted.schema.time_parser.parse_as_of(as_of)
    log_end = parse_log_end(unfitted, complete_until)
    notes = read_notes(source)
    if not notes and is_document_directory(source):
        freshness = Freshness.fit(source, complete_until, text=TextModel(), **settings)
        facts = drop_old_revisions(freshness.history.read_all(), at)
        facts = facts.take(facts.get_numbers("deleted") == 0)
        require_predicates(settings, ())
        if freshness.complete_until is None:  # files that were copied together must not supersede each other
            facts.numbers["time"] -= facts.numbers["time"] % 60
    else:
        facts = _read_facts(source, notes, unfitted.schema)
        require_predicates(settings, facts.get_scalars("predicate"))
        is_keyed = facts.get_ids("concept") != 0
        text = TextModel() if "text" in facts.scalars and not is_keyed.all() else None
        options: dict[str, Any] = settings | {"keys": None, "text": text}  # parsing has applied the keys
        freshness = Freshness(**options)
        if is_keyed.any():
            freshness.complete_until = log_end
            freshness.history.add(facts.take(is_keyed))
            cache.fit_model(freshness)
    if not 0 < len(facts) <= MAX_ROW_COUNT:
        raise InputError(f"{source} has {len(facts):,} facts, but ask takes 1 to {MAX_ROW_COUNT:,}.")
    corpus = Corpus(facts.to_records(), cache.embed_texts, partial(embed_normalized, local_embedder))
    return corpus.check_question(freshness, question, k, as_of)


def _read_facts(source: Path, notes: list[dict[str, Any]], schema: Schema) -> FactTable:
    """Return the rows that have a value or a text. A note may lack a date, but a table's row may not."""
    rows = schema.to_rows(notes or source)
    facts = schema.parse(rows) if notes else schema.parse_history(rows)
    facts = facts.take(facts.get_value_ids() != 0)
    if len(rows) and not len(facts):
        keys = ", ".join(rows.get_keys())
        raise InputError(f"{source} has no row with a value or a text. The keys found are {keys}.", "keys")
    if len(facts) and "text" not in facts.scalars and not facts.get_ids("concept").any():
        raise schema.make_unkeyed_error(rows)
    return facts
