"""Ranking with the exponents of a ranking fit, without hiding a stale answer from the guard."""

from dataclasses import replace

from perishable.evidence.assessor import Assessor
from perishable.retrieval.hits import Hits
from perishable.retrieval.query_time import QueryTime
from perishable.retrieval.ranking import Ranker, Ranking
from perishable.retrieval.scoring import Scoring


def create_ranker(freshness: Assessor, k: int | None, scoring: Scoring) -> Ranker:
    """Return a ranker with the exponents of `scoring` if it sets one, else with the fitted pair, if any."""
    fitted = freshness.inference
    if fitted.alpha is None or scoring.is_product:
        return Ranker(freshness, k, scoring)
    return TunedRanker(freshness, k, Scoring(fitted.alpha, fitted.beta, scoring.min_validity))


class TunedRanker(Ranker):
    """Reports the most relevant hit as withheld if it fails and a fresher hit displaces it.

    The fresher hit may be about something else, and would pass any check.
    """

    def rank[T](self, hits: Hits[T], query_time: QueryTime) -> Ranking[T]:
        ranking = super().rank(hits, query_time)
        if ranking.withheld or not ranking.hits:
            return ranking
        # For a question about all versions, both rankings start with the earlier values of their best hit.
        by_relevance = Ranker(self.freshness, 1).rank(hits, query_time).hits
        best = by_relevance[-1].evidence
        if best.status == "current" or by_relevance[0].item is ranking.hits[0].item:
            return ranking
        return replace(ranking, withheld=(best,))
