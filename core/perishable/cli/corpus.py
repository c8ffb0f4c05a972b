"""An in-memory store with exact cosine search, for the commands."""

from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any

import numpy as np
import pandas as pd

from perishable.evidence.assessor import Assessor
from perishable.evidence.record import Evidence, get_text
from perishable.facts.arrays import Array
from perishable.facts.values import to_name
from perishable.guard.trace import Trace
from perishable.guard.verdict import Verdict
from perishable.retrieval.coroutines import Calls, call_io
from perishable.retrieval.hits import Hits
from perishable.retrieval.ranking import Ranker
from perishable.retrieval.search import Search
from perishable.retrieval.stores import SearchCache, SearchRequest, SearchResponse, Store

type Record = Mapping[str, Any]
type UnitEmbedder = Callable[[list[str]], Array]


class Corpus(Store[Record]):
    """Facts under the standard field names. A keyed fact is matched by its text and by its concept's name."""

    def __init__(
        self, records: Sequence[Record], embed_texts: UnitEmbedder, embed_queries: UnitEmbedder
    ) -> None:
        self._records: list[Record] = [{**record, "text": get_text(record)} for record in records]
        phrases = np.array(list(map(_get_phrases, self._records)), object)
        self._phrase_indices, distinct_phrases = pd.factorize(phrases.ravel())
        self._vectors, self._embed_queries = embed_texts(list(distinct_phrases)), embed_queries

    def fetch(self, request: SearchRequest) -> Calls[SearchResponse[Record]]:
        similarity = self._vectors @ (yield from call_io(self._embed_queries, None, [request.text]))[0]
        relevance = similarity[self._phrase_indices].reshape(-1, 2).mean(axis=1, dtype=float)
        indices = (-relevance).argsort(kind="stable")[: request.count].tolist()
        hits: Hits[Record] = Hits(self._records, self._records, relevance, itemgetter("text"))
        return SearchResponse(hits.take(indices), "more" if len(indices) < len(hits) else "nothing")

    def check_question(
        self, freshness: Assessor, question: str, k: int, as_of: Any = None
    ) -> tuple[list[Evidence], Verdict]:
        """Return the evidence, best first, and the verdict on answering with the best."""
        trace, record_count = Trace(question=question), len(self._records)
        self.question, self.cache = question, SearchCache()
        search = Search(Ranker(freshness, k), question, as_of, trace)
        result = search.run_calls(search.search_store(self, record_count, record_count))
        evidence = [hit.evidence for hit in result.hits]
        trace.record_reranked(evidence)
        return evidence, trace.check_answer()


def _get_phrases(record: Record) -> tuple[str, str]:
    """Return two texts to embed. The second omits the value, which says little about the concept."""
    if "subject" in record and "predicate" in record:
        question = f"What is the {to_name(record['predicate'])} of {to_name(record['subject'])}?"
        return record["text"], question.replace("_", " ")
    return record["text"], record["text"]
