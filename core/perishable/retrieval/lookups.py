"""Version lookups. A newer version of a hit need not resemble the question, so it is found by its keys."""

import warnings
from dataclasses import replace
from itertools import batched

from perishable.errors import PerishableWarning
from perishable.facts.schema import Schema
from perishable.retrieval.candidates import ConceptKey, Metadata, get_concept_keys
from perishable.retrieval.coroutines import Calls
from perishable.retrieval.filters import ConceptFilter
from perishable.retrieval.hits import Hits
from perishable.retrieval.stores import SearchRequest, SearchResponse, Store

MAX_LOOKUPS = 12


class VersionLookup[T]:
    """The version lookups of one search.

    Args:
        hits: The response to the question, which `set_hits` replaces.
        revision_time: If set, only each document's latest revision at that time is needed.

    Attributes:
        concepts: The key of each of `hits`.
        versions: The versions found that `hits` lacks.
        resolved: The concepts that were looked up.
        failed: The concepts whose lookup was truncated, or rejected by a known store.
        is_available: Whether the store takes filters, as far as is known.
    """

    def __init__(
        self, store: Store[T], schema: Schema, hits: Hits[T], revision_time: float | None, max_fetch: int
    ) -> None:
        self._store, self._backend, self._schema = store, store.backend, schema
        self._revision_time, self._max_fetch, self._lookup_count = revision_time, max_fetch, 0
        self.versions: Hits[T] = hits.take([])
        self.is_available = store.backend.lookup_batch_size > 0
        self.resolved: set[ConceptKey] = set()
        self.failed: set[ConceptKey] = set()
        self.set_hits(hits)

    def set_hits(self, hits: Hits[T]) -> None:
        self.hits, self.concepts = hits, get_concept_keys(self._schema, hits.metadata)
        if len(self.versions):
            self.versions = self.versions.exclude(hits)

    def fetch_versions(self, concepts: list[ConceptKey]) -> Calls[bool]:
        """Fetch every version of `concepts` by filter, and return whether any of them is a new candidate."""
        version_count = len(self.versions)
        needs_scores = self._store.is_overridden or not self._backend.has_unscored_lookups
        concepts = [
            concept for concept in concepts if concept not in self.resolved and concept in self.concepts
        ]
        for batch in map(set, batched(concepts, self._backend.lookup_batch_size or 1, strict=False)):
            if not self.is_available or self._lookup_count == MAX_LOOKUPS:
                break
            self._lookup_count += 1
            try:
                yield from self._fetch_batch(batch, self._revision_time, needs_scores)
            except NotImplementedError:
                self.is_available = False
            except Exception as error:
                warn_of_rejection("a filter on the subject, predicate or document key", error)
                self.is_available = False
                self.failed.update(concepts if self._backend.is_known else ())
        return len(self.versions) > version_count

    def search_versions(self, concept: ConceptKey, count: int) -> Calls[None]:
        """Search without a filter for the name of `concept`, and if that fails for its best hit's text.

        A search resolves the concept if it finds it, but not in the second half of its `count` hits.
        """
        known = _select_concepts(self.hits, self.concepts, {concept})
        for text in [" ".join(concept), known.get_text(0)] if len(concept) == 2 else [known.get_text(0)]:
            try:
                response = yield from self._store.fetch(SearchRequest(text, count, "neighbors"))
            except Exception as error:
                return warn_of_rejection("a search for a concept's versions", error)
            concepts = get_concept_keys(self._schema, response.hits.metadata)
            versions = _select_concepts(response.hits, concepts, {concept}).exclude(known)
            self.versions = self.versions.concatenate(versions.mask_relevance(False))
            if concept in concepts and concept not in concepts[(count + 1) // 2 :]:
                return self.resolved.add(concept)
        return None

    def _fetch_batch(
        self, batch: set[ConceptKey], revision_time: float | None, needs_scores: bool
    ) -> Calls[None]:
        schema, backend = self._schema, self._backend
        known = _select_concepts(self.hits, self.concepts, batch)
        has_documents = any(len(concept) == 1 for concept in batch)
        if not has_documents or schema.scope or schema.find_tenant_keys(known.metadata[0]):
            revision_time = None  # tenants that share a document key have their own latest revisions
        concept_filter = ConceptFilter(schema, batch, known.metadata, revision_time=revision_time)
        is_countable = revision_time is None and not self._store.is_overridden
        if is_countable and backend.count_matches(concept_filter) == len(known):
            return self.resolved.update(batch)  # every version is a candidate already

        needs_scores |= has_documents
        response = yield from self._fetch_matches(concept_filter, needs_scores)
        concepts, subjects = get_concept_keys(schema, response.hits.metadata), {key[0] for key in batch}
        if not (backend.is_known or all(concept and concept[0] in subjects for concept in concepts)):
            raise NotImplementedError  # the store ignored the filter
        if response.remainder != "nothing":
            self.failed |= batch
        elif not batch.issubset(concepts):
            if revision_time is not None:  # the user's filter may exclude the latest revision
                return (yield from self._fetch_batch(batch, None, needs_scores))
            raise NotImplementedError  # the filter missed known hits, so the store uses other keys

        versions = _select_concepts(response.hits, concepts, batch).exclude(known)
        # An unseen version is less relevant than every hit, so its score only orders versions of one time.
        if not needs_scores and _has_tied_versions(schema, versions.metadata):
            return (yield from self._fetch_batch(batch, revision_time, needs_scores=True))
        self.versions = self.versions.concatenate(
            versions if response.is_scored else versions.mask_relevance(False)
        )
        return self.resolved.update(batch)

    def _fetch_matches(self, concept_filter: ConceptFilter, needs_scores: bool) -> Calls[SearchResponse[T]]:
        """Send a lookup, again with one type per key if it is rejected, and again if it is truncated."""
        count = int(min(self._backend.lookup_count, self._max_fetch))
        request = SearchRequest(self._store.question, count, "versions", concept_filter, needs_scores)
        try:
            response = yield from self._store.fetch(request)
        except Exception:
            typed_filter = replace(concept_filter, converts_types=False)
            if typed_filter.build_clauses() == concept_filter.build_clauses():
                raise
            response = yield from self._store.fetch(request := replace(request, filter=typed_filter))
        if response.remainder == "more" and request.count < self._max_fetch:
            return (yield from self._store.fetch(replace(request, count=self._max_fetch)))
        return response


def _select_concepts[T](hits: Hits[T], concepts: list[ConceptKey | None], batch: set[ConceptKey]) -> Hits[T]:
    return hits.take([index for index, concept in enumerate(concepts) if concept in batch])


def _has_tied_versions(schema: Schema, metadata: Metadata) -> bool:
    times = map(str, schema.get_column(metadata, "time"))
    return len(set(zip(get_concept_keys(schema, metadata), times, strict=True))) < len(metadata)


def warn_of_rejection(request: str, error: Exception) -> None:
    # The error's message is omitted, because it may contain a URL with a password.
    message = f"The store rejected {request} ({type(error).__name__}), so results may be marked as capped."
    warnings.warn(message, PerishableWarning, stacklevel=2)
