"""pgvector. Keys and values reach it only as bound parameters.

Its HNSW and IVFFlat indexes stop at `ef_search` or `probes`, and filter afterwards. Only the initial search
uses them. Later requests order by `distance + 0`, which no index serves, so a short response is complete.
"""

from typing import Any

from sqlalchemy import Numeric, and_, any_, case, func, literal, not_, or_, true
from sqlalchemy.dialects.postgresql import ARRAY, JSONB

from perishable.retrieval.filters import Clause, ConceptFilter, TimeFilter
from perishable.retrieval.stores import Backend, Remainder, SearchRequest

_EPOCH_NUMBER, _ISO_DATE = r"^[0-9]{9,13}([.][0-9]+)?$", r"^[0-9]{4}-[01][0-9]-[0-3][0-9]($|[T ])"


class PostgresBackend(Backend):
    def get_remainder(self, request: SearchRequest, hit_count: int) -> Remainder:
        return super().get_remainder(request, hit_count) if request.needs_scan else "more"

    def build_condition(
        self, column: Any, metadata_filter: ConceptFilter | TimeFilter | None, *, has_gin_index: bool
    ) -> Any:
        """Return an SQL condition on the JSON `column`, in the form that a GIN or a `->>` index serves."""
        if metadata_filter is None:
            return true()
        if isinstance(metadata_filter, TimeFilter):
            time = column[metadata_filter.key].astext
            number = time.cast(Numeric)
            is_later = or_(
                *(and_(number > low, number < high) for low, high in metadata_filter.excluded_ranges)
            )
            return case(
                (time.regexp_match(_EPOCH_NUMBER), not_(is_later)),
                (time.regexp_match(_ISO_DATE), func.left(time, 10).collate("C") <= metadata_filter.last_date),
                else_=true(),
            )

        def match_clause(clause: Clause) -> Any:
            conditions = [column[key].astext.in_(list(map(str, values))) for key, values in clause.items()]
            if has_gin_index:  # only for the first key, since the index is slow at combinations of two lists
                (key, values), *_ = clause.items()
                objects = literal([{key: value} for value in values], ARRAY(JSONB, dimensions=1))
                conditions[0] = column.contains(any_(objects))
            return and_(*conditions)

        return or_(*map(match_clause, metadata_filter.build_clauses()))
