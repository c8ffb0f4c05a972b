"""FAISS. It stores no metadata, so an inverted index finds the rows of a concept."""

from collections.abc import Callable
from typing import Any, Self, cast

import faiss
import numpy as np

from perishable.facts.arrays import Array, Ints
from perishable.retrieval.backends.inverted_index import StoredRecords, find_rows
from perishable.retrieval.filters import ConceptFilter
from perishable.retrieval.stores import LOOKUP_BATCH_SIZE, Metric, ProxyBackend, Remainder, SearchRequest

METRICS: dict[int, Metric] = {
    faiss.METRIC_INNER_PRODUCT: "product",
    faiss.METRIC_L2: "squared l2",
    faiss.METRIC_L1: "l1",
}
# A scan returns this fraction of the index at little extra cost, which saves an expansion a second scan.
SCAN_FRACTION, MAX_SCAN_COUNT = 0.02, 2_000


class FaissBackend(ProxyBackend):
    """Replaces the FAISS index. `get_records` is None unless the docstore is in memory."""

    def __init__(self, index: Any, get_records: Callable[[], StoredRecords] | None) -> None:
        metric = METRICS.get(index.metric_type)
        super().__init__(metric, LOOKUP_BATCH_SIZE if metric and get_records else 0)
        self.client, self._get_records = index, cast("Callable[[], StoredRecords]", get_records)
        self._scan: tuple[Array, Array] | None = None

    def count_matches(self, concept_filter: ConceptFilter) -> int:
        return len(find_rows(self.client, concept_filter, self._get_records()))

    def bind_request(self, request: SearchRequest) -> Self:
        """Also set `row_count`, the number of rows that `request` searches."""
        self._rows, self.row_count = None, self.client.ntotal
        if isinstance(request.filter, ConceptFilter):
            self._rows = np.array(find_rows(self.client, request.filter, self._get_records()), np.int64)
            self.row_count = len(self._rows)
        return super().bind_request(request)

    def search(self, query: Array, count: int) -> tuple[Any, Any]:
        self._searched_count = count
        if self._rows is not None:
            scores, labels = _search_rows(self.client, query, self._rows)
            self._is_complete = -1 not in labels
            return scores, labels
        if self.request.is_lookup or not _is_exhaustive(self.client):
            return tuple(self.client.search(query, count))
        if self._scan is None or self._scan[0].shape[1] < count:
            scan_count = min(int(SCAN_FRACTION * self.row_count), MAX_SCAN_COUNT)
            self._scan = tuple(self.client.search(query, max(count, scan_count)))
        return self._scan[0][:, :count], self._scan[1][:, :count]

    def get_remainder(self, request: SearchRequest, hit_count: int) -> Remainder:
        if self._rows is not None:
            return "nothing" if self._is_complete else "unreachable"
        if hit_count >= self.row_count:
            return "nothing"
        if self._searched_count < self.row_count or hit_count == request.count:
            return "more"
        return "nothing" if _is_exhaustive(self.client) else "unreachable"  # an approximate index skips rows


def _is_exhaustive(index: Any) -> bool:
    if isinstance(index, faiss.IndexIDMap | faiss.IndexPreTransform):
        return _is_exhaustive(faiss.downcast_index(index.index))
    return isinstance(index, faiss.IndexFlatCodes)


def _search_rows(index: Any, query: Array, rows: Ints) -> tuple[Any, Any]:
    """Return the scores and labels of all `rows`, best first, bypassing any approximate index structure."""
    if not len(rows):
        return np.zeros((1, 0), np.float32), np.zeros((1, 0), np.int64)
    # An IndexIDMap cannot reconstruct by id, and HNSW is approximate under a selector.
    if type(index) is faiss.IndexIDMap:
        ids = faiss.vector_to_array(index.id_map)
        scores, indices = _search_rows(
            faiss.downcast_index(index.index), query, np.isin(ids, rows).nonzero()[0]
        )
        return scores, np.where(indices < 0, -1, ids[indices])
    try:
        vectors = index.reconstruct_batch(rows)
    except RuntimeError:  # inverted lists without a direct map
        selector, ivf_index = faiss.IDSelectorBatch(rows), faiss.try_extract_index_ivf(index)
        parameters: Any = faiss.SearchParametersIVF() if ivf_index else faiss.SearchParameters()
        if ivf_index:
            parameters.nprobe = ivf_index.nlist
        parameters.sel = selector
        return tuple(index.search(query, len(rows), params=parameters))
    scores, indices = faiss.knn(query, vectors, len(rows), index.metric_type)
    return scores, np.where(indices < 0, -1, rows[indices])
