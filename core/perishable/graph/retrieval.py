"""Multi-hop retrieval for every framework.

Each hit is one hop, and carries the evidence of the least valid hop on the path to it. An answer that names
only the end of a path therefore fails if any hop is stale.
"""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from pydantic import Field, PrivateAttr
from scipy import sparse

from perishable.embedders import Embedder
from perishable.errors import PerishableWarning
from perishable.evidence.record import Evidence
from perishable.facts.table import Fact
from perishable.facts.values import to_name, to_scalar
from perishable.graph.edges import compute_pagerank
from perishable.graph.event_graph import EventGraph
from perishable.graph.events import TRIPLE, Events, read_events
from perishable.graph.paths import BEAM_WIDTH, BeamSearch, GraphIndex, Hop, Path
from perishable.graph.question import Question
from perishable.graph.rules import Rules
from perishable.retrieval.options import RankingOptions
from perishable.retrieval.query_time import QueryTime
from perishable.retrieval.ranking import RankedHit
from perishable.retrieval.run import Run
from perishable.retrieval.scoring import Scoring

DEFAULT_HOP_COUNT = 8


class PathOptions(RankingOptions):
    """The options of a graph retriever: those of `RankingOptions` except `scores` and `shadow`, and these.

    Attributes:
        max_hops: The maximum path length.
        filter: The metadata values that an event must have to be traversed or returned.
        embedder: Matches the question's words to predicates by cosine similarity.
    """

    max_hops: int = Field(3, ge=1, le=8)
    filter: dict[str, Any] = Field(default_factory=dict)
    embedder: Embedder | None = Field(None, exclude=True)
    scores: Literal["auto"] = "auto"
    shadow: None = Field(None, exclude=True)
    _cached_index: tuple[Any, GraphIndex] | None = PrivateAttr(None)

    def find_hops(
        self, graph: EventGraph | Events, text: str, *, k: int, run: Run | None, as_of: Any = None
    ) -> list[tuple[RankedHit[Any], dict[str, Any]]]:
        """Return the hops of the best paths, each with its `metadata["freshness"]`.

        There are at most `k`, unless the best path is longer.
        """
        search = self.create_search(text, k, run, as_of)
        query_time = QueryTime.parse(self.freshness, text, search.as_of, self.focus)
        index = self._get_index(graph if isinstance(graph, Events) else graph.events, run)
        rules = graph.forecaster.rules if isinstance(graph, EventGraph) and graph.forecaster else None
        question = index.question_parser.parse(text)
        if not len(question.entities):
            _warn_of_no_entity(index)
        beam_search = BeamSearch(index, self.freshness, question, query_time, max(BEAM_WIDTH, k))
        scoring = search.ranker.scoring
        paths = _sort_paths(list(beam_search.find_paths(self.max_hops)), question, scoring, rules)
        kept = [path for path in paths if path.validity >= scoring.min_validity]
        hits = [_make_hit(hops, score) for hops, score in _select_hops(kept, k, scoring)]
        if run:
            required = _find_required_hops(paths, question, k, scoring) if len(kept) < len(paths) else []
            withheld = [hop.evidence for hop in required if hop.validity < scoring.min_validity]
            run.record_search(self.freshness, [hit.evidence for hit, _ in hits], withheld)
        return hits

    def _get_index(self, events: Events, run: Run | None) -> GraphIndex:
        schema = self.freshness.schema
        fetched = [fact for refresh in run.refreshed for fact in refresh.facts] if run else []
        triples = [fact for fact in fetched if all(to_scalar(fact.get(key)) is not None for key in TRIPLE)]
        if triples:
            return GraphIndex(events.extend(read_events(schema, triples)), schema, self.filter, self.embedder)
        inputs, cached = (events, schema, dict(self.filter), self.embedder), self._cached_index
        if cached is None or cached[0] != inputs:
            cached = self._cached_index = inputs, GraphIndex(*inputs)
        return cached[1]


def _sort_paths(paths: list[Path], question: Question, scoring: Scoring, rules: Rules | None) -> list[Path]:
    """Sort by score, then valid paths first, then by the personalized PageRank of the last entity."""
    if not paths:
        return []
    hops = list({(path.hops[-1].row, path.hops[-1].end): path.hops[-1] for path in paths}.values())
    entities, endpoints = np.unique([(hop.start, hop.end) for hop in hops], return_inverse=True)
    weights = np.array([hop.validity for hop in hops])
    if rules:
        weights *= rules.get_max_confidences(np.array([2 * hop.predicate + hop.is_inverse for hop in hops]))
    starts, stops = endpoints.reshape(-1, 2).T
    adjacency = sparse.csr_array((weights, (starts, stops)), (len(entities), len(entities)))
    seeds = np.isin(entities, question.entities)[None].astype(float)
    rank = dict(zip(entities.tolist(), compute_pagerank(adjacency, seeds, steps=8)[0].tolist(), strict=True))
    return sorted(
        paths,
        key=lambda path: (-_score_path(path, scoring), not _is_path_valid(path), -rank[path.entities[-1]]),
    )


def _score_path(path: Path, scoring: Scoring) -> float:
    return float(scoring.compute_score(path.relevance, path.validity, keyed=True))


def _is_path_valid(path: Path) -> bool:
    return all(hop.validity >= hop.candidates.get_state(hop.selection.row).threshold for hop in path.hops)


def _select_hops(paths: Iterable[Path], k: int, scoring: Scoring) -> list[tuple[Sequence[Hop], float]]:
    """Return the path prefix and score of each hop of the whole paths that fit in `k`, last hop first."""
    prefixes: dict[int, tuple[Sequence[Hop], float]] = {}
    for path in paths:
        new_prefixes = [path.hops[:length] for length in range(len(path.hops), 0, -1)]
        new_prefixes = [hops for hops in new_prefixes if hops[-1].row not in prefixes]
        if len(prefixes) + len(new_prefixes) <= k or not prefixes:
            prefixes.update((hops[-1].row, (hops, _score_path(path, scoring))) for hops in new_prefixes)
    return list(prefixes.values())


def _find_required_hops(paths: list[Path], question: Question, k: int, scoring: Scoring) -> list[Hop]:
    """Return the hops that the answer requires, returned or not: those of the most relevant path.

    If that path leaves stems of the question unmatched, its ties and their forward extensions count too.
    """
    paths = sorted(paths, key=lambda path: -path.relevance)
    best = paths[0]
    required = {hop.row: hop for hop in best.hops}
    if not question.is_explained_by(best.predicates):
        ties = [path for path in paths if path.relevance == best.relevance]
        starts = {path.hops[-1].row for path in ties}
        extensions = [
            path
            for path in paths
            if len(path.hops) > len(best.hops)
            and path.hops[len(best.hops) - 1].row in starts
            and not any(hop.is_inverse for hop in path.hops[len(best.hops) :])
        ]
        required |= {hops[-1].row: hops[-1] for hops, _ in _select_hops(ties + extensions, k, scoring)}
    return list(required.values())


def _make_hit(hops: Sequence[Hop], score: float) -> tuple[RankedHit[Any], dict[str, Any]]:
    evidence = [hop.evidence for hop in hops]
    fact, weakest = evidence[-1].fact, min(reversed(evidence), key=_get_weakness_key)
    path = [
        {key: item.fact[key] for key in TRIPLE} | {"status": item.status, "validity": item.validity}
        for item in evidence
    ]
    # Arrows suit a predicate that is a verb as well as one that is a noun.
    text = str(fact.get("text") or " -> ".join(to_name(fact[key]) for key in TRIPLE))
    others = tuple(item for item in evidence if item is not weakest)
    inherited = replace(weakest, fact=Fact({**weakest.fact, "text": text}), premises=others)
    return RankedHit(Fact({**fact, "text": text}), score, inherited), inherited.to_json() | {"path": path}


def _get_weakness_key(evidence: Evidence) -> tuple[bool, float]:
    """Return a sort key on which a failing or unrated hop is below every passing one."""
    validity = evidence.validity if evidence.curve else 0.0
    return evidence.curve is not None and validity >= evidence.threshold, validity


def _warn_of_no_entity(index: GraphIndex) -> None:
    # Without the question, so that Python shows it only once.
    examples = ", ".join(f"{name!r:.60}" for name in index.question_parser.get_example_names())
    hint = (
        f"Use a full name as the graph spells it: {examples}." if examples else "No event passes the filter."
    )
    message = f"The question names no entity of the graph, so nothing was retrieved. {hint}"
    warnings.warn(message, PerishableWarning, stacklevel=2)
