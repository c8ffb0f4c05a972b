"""The record of one attempt: the hits that the model was shown, and its outputs."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from functools import partial
from itertools import islice
from typing import Any

from perishable.embedders import Embedder, embed_normalized
from perishable.errors import SetupError
from perishable.evidence.assessor import Assessor
from perishable.evidence.record import METADATA_KEY, Evidence, format_hit, get_text, get_value
from perishable.guard.contexts import Context, ModelOutput
from perishable.guard.hits import (
    Hit,
    PackedHits,
    assess_hits,
    find_hits,
    pack_hits,
    parse_evidence,
    serialize_evidence,
)
from perishable.guard.requests import Request
from perishable.guard.stance import is_small_talk, states_nothing
from perishable.guard.usage import find_used_evidence
from perishable.guard.verdict import Criterion, Verdict
from perishable.retrieval.run import Refresh, select_facts

type _Attributions = list[tuple[str, Sequence[Evidence]]]

_NO_ASSESSED_HITS = (
    "The guard recorded no assessed hits, so it cannot check the answer. Retrieve inside the guarded chain "
    "with FreshRetriever, FreshnessCompressor or FreshnessPostprocessor."
)
_BEST_MATCH_STEP = "(no fact was cited: the best match stands for the answer)"
_WITHHELD_STEP = "(needed, but left out of the hits)"
_REFRESH_HEADER = "These facts were fetched just now, and replace any older ones above:"


class Trace:
    """Collects an attempt's events from any thread, and checks them on demand.

    Frameworks swallow the errors of their callbacks, so work that can fail is deferred to the checks.

    Attributes:
        freshness: The assessor that was given, or else that of the first search.
        refreshed: What was fetched for this attempt. Searches merge it into their hits.
        live_evidence: In shadow mode, the evidence of the hits that live mode would have returned.
        outputs: The model outputs that followed at least one context.
    """

    def __init__(
        self,
        criterion: Criterion | None = None,
        question: str = "",
        as_of: Any = None,
        freshness: Assessor | None = None,
        embedder: Embedder | None = None,
        refreshed: Sequence[Refresh] = (),
    ) -> None:
        self.criterion, self.question, self.as_of = criterion or Criterion(), question, as_of
        self.freshness, self.refreshed = freshness, refreshed
        self.outputs: list[ModelOutput] = []
        self.live_evidence: list[Evidence] = []
        self._embedder = embedder
        self._contexts: list[Context] = []
        # Each entry holds its annotation, so that the id is not reused.
        self._search_evidence: dict[int, tuple[object, Evidence]] = {}
        self._search_times: set[datetime] = set()
        self._withheld: list[Evidence] = []
        self._has_searched = self._is_assessed = False
        self._safety: dict[bool, bool] = {}  # the results of `is_safe`, which runs for every token
        self._lock = threading.RLock()

    def record_search(
        self,
        freshness: Assessor,
        evidence: Sequence[Evidence],
        withheld: Sequence[Evidence] = (),
        annotations: Sequence[object] = (),
    ) -> None:
        """Implement `Run`. The hits count once they are recorded, since a reranker may still drop them."""
        with self._lock:
            self.freshness, self._has_searched = self.freshness or freshness, True
            for annotation, item in zip(annotations, evidence, strict=False):
                self._search_evidence[id(annotation)] = annotation, item
            self._search_times.update(item.at for item in evidence)
            self._withheld.extend(withheld)
            self._invalidate()

    def record_hits(
        self, hits: Sequence[Hit], ids: Sequence[str | None] = (), *, from_previous_turn: bool = False
    ) -> Context:
        """Record `hits` in descending relevance order. Those of a previous turn count only if used."""
        with self._lock:
            context = Context(hits, ids, from_previous_turn, [], [])
            for text, metadata in hits:
                evidence, is_searched = self._find_evidence(text, metadata)
                context.recorded.append(evidence)
                context.is_searched.append(is_searched and not from_previous_turn)
            self._contexts.append(context)
            self._invalidate()
            return context

    def record_result(self, result: object, *, from_previous_turn: bool = False) -> Context | None:
        """Record the hits in a tool's result or a run's input, if it has any."""
        hits = find_hits(result, self.freshness.schema if self.freshness else None)
        return self.record_hits(hits, from_previous_turn=from_previous_turn) if hits else None

    def record_reranked(self, evidence: Sequence[Evidence]) -> Context:
        """Record hits that a search selected from earlier contexts, and exclude those contexts."""
        # Evidence that was parsed from JSON lacks most metadata, so it must not get a fingerprint.
        complete = {id(item) for _, item in self._search_evidence.values()}
        hits = [(get_text(item.fact), item.fact if id(item) in complete else {}) for item in evidence]
        texts = {text for text, _ in hits}.union(*(refresh.failing_texts for refresh in self.refreshed))
        with self._lock:
            sources = [context for context in self._contexts if any(hit[0] in texts for hit in context.hits)]
            self.exclude_contexts(sources)
            self._contexts.append(Context(hits, (), False, list(evidence), [True] * len(hits)))
            return self._contexts[-1]

    def record_refreshed(self) -> PackedHits:
        """Record and pack the fetched facts of an attempt that does not search again.

        The result's "note" is the text that shows them to the model.
        """
        selections = (
            select_facts(item, item.failing_texts, self.question, self._score_texts)
            for item in self.refreshed
        )
        facts = {get_text(fact): fact for selection in selections for fact in selection}
        with self._lock:
            first_number = 1 + max((len(context.hits) for context in self._contexts), default=0)
            context = self.record_hits(list(facts.items()))
            self._assess()
        numbered = enumerate(context.evidence, first_number)
        lines = [format_hit(number, item.label, get_text(item.fact)) for number, item in numbered]
        deleted = [item.document for item in self.refreshed if item.document and not item.facts]
        lines += (f"The document {next(iter(keys.values()))} was deleted." for keys in deleted)
        return pack_hits([context.serialize_hits()]) | {"note": "\n\n".join([_REFRESH_HEADER, *lines])}

    def record_packed(self, packed: Mapping[str, Any], *, from_previous_turn: bool = False) -> None:
        """Record the result of `pack_hits`."""
        for hits in packed["hits"]:
            self.record_hits(hits, from_previous_turn=from_previous_turn)
        if not from_previous_turn:
            replaced = {text for refresh in self.refreshed for text in refresh.failing_texts}
            withheld = (parse_evidence(*hit) for hit in packed["withheld"] if hit[0] not in replaced)
            self._withheld.extend(filter(None, withheld))
            self._invalidate()

    def record_output(self, output: object, prompt: str = "") -> None:
        """Record text, content blocks, tool calls or structured output. `prompt` gives citation numbers."""
        with self._lock:
            last, context_count = self.outputs[-1] if self.outputs else None, len(self._contexts)
            if last and (last.context_count, last.prompt) == (context_count, prompt):
                self.outputs[-1] = ModelOutput([*last.parts, output], prompt, context_count)
            elif context_count:
                self.outputs.append(ModelOutput([output], prompt, context_count))

    def exclude_contexts(self, contexts: Iterable[Context]) -> None:
        """Stop counting `contexts` for later outputs, as when the branch that retrieved them has failed."""
        with self._lock:
            for context in contexts:
                if context.excluded_from is None:
                    context.excluded_from = len(self.outputs)
            self._invalidate()

    def merge(self, inner: Trace) -> None:
        """Append the record of a guarded run that was nested in this one."""
        with self._lock:
            context_offset, output_offset = len(self._contexts), len(self.outputs)
            for context in inner._contexts:
                start = None if context.excluded_from is None else context.excluded_from + output_offset
                self._contexts.append(replace(context, excluded_from=start))
            for output in inner.outputs:
                context_count = output.context_count + context_offset
                self.outputs.append(replace(output, context_count=context_count, attributions=None))
            self.freshness = self.freshness or inner.freshness
            self._has_searched |= inner._has_searched
            self._withheld += inner._withheld
            self._invalidate()

    def pack_contexts(self) -> PackedHits | None:
        """Return the active contexts as JSON values, or None if nothing was retrieved."""
        with self._lock:
            self._assess()
            contexts = [context.serialize_hits() for context in self._contexts if context.is_active]
            if not (contexts or self._has_searched):
                return None
            return pack_hits(contexts or [[]], map(serialize_evidence, self._withheld))

    def compute_fingerprints(self, request: Request) -> frozenset[str]:
        """Return the fingerprints of the recorded hits that `request` covers."""
        texts = request.passages
        fingerprints = (
            context.compute_fingerprint(index)
            for context in self._contexts
            for index, (text, _) in enumerate(context.hits)
            if text in texts
        )
        return frozenset(filter(None, fingerprints))

    def is_safe(self, *, needs_evidence: bool = True) -> bool:
        """Return whether every answer from the hits so far would pass, so that tokens need no buffering."""
        with self._lock:
            if needs_evidence not in self._safety:
                has_hits = any(context.hits and context.is_active for context in self._contexts)
                is_sufficient = has_hits or not (needs_evidence or self._has_retrieved())
                self._safety[needs_evidence] = is_sufficient and self._are_all_hits_safe()
            return self._safety[needs_evidence]

    def check_steps(self) -> Verdict | None:
        """Return the verdict on the steps so far, or None if they used no evidence."""
        with self._lock:
            return self._evaluate_if_used(self._attribute_outputs()) if self._can_check() else None

    def check_text(self, text: object) -> Verdict | None:
        """Return the verdict on a tool call or an error message alone, or None if it uses no evidence."""
        with self._lock:
            if not self._can_check() or self.is_safe(needs_evidence=False):
                return None
            self._assess()
            output = ModelOutput([text], "", len(self._contexts))
            evidence = self._attribute(output, -1)  # -1: no context is excluded
            return self._evaluate_if_used(list(zip(output.steps, evidence, strict=True)))

    def check_draft(self) -> Verdict | None:
        """Return the verdict on the outputs of a run that raised an error, or None if none can be given."""
        with self._lock:
            for context in self._contexts:  # the error has excluded them all, and no fallback followed
                if context.excluded_from == len(self.outputs):
                    context.excluded_from = None
            return self.check_answer(needs_evidence=False) if self._can_check() else None

    def check_answer(
        self, get_answer: Callable[[], object] | None = None, *, needs_evidence: bool = True
    ) -> Verdict:
        """Return the final verdict. If every hit passes, attribution waits until its result is read.

        Args:
            get_answer: Returns the run's output, which counts if no model output followed the last context.
            needs_evidence: If False, a turn that retrieved and used nothing passes as unchecked.

        Raises:
            SetupError: If the run needs evidence or retrieved hits, and none of them can be assessed.
        """
        with self._lock:
            needs_evidence = needs_evidence or self._has_retrieved()
            if needs_evidence and not self._can_check():
                raise SetupError(_NO_ASSESSED_HITS)
            needs_evidence = needs_evidence and not is_small_talk(self.question)
            if needs_evidence and self.is_safe():
                return Verdict.defer(partial(self._evaluate_answer, get_answer))
            steps = self._attribute_answer(get_answer)
            needs_evidence = needs_evidence and not states_nothing([text for text, _ in steps])
            is_checked = needs_evidence or any(evidence for _, evidence in steps)
            return self._evaluate_answer() if is_checked else Verdict.make_unchecked()

    def is_failing_live(self, verdict: Verdict) -> bool:
        """Estimate whether a shadow run's `verdict` would also be a failure in live mode.

        Live, the model would use each failing hit if it is still returned, and otherwise its replacement.
        """
        live = self.live_evidence
        if verdict.ok or not live:
            return not verdict.ok
        substitutes = {value: item for item in live for value in item.replaced}
        substitutes |= {get_text(item.fact): item for item in live}
        facts = [fact for request in verdict.reacquire for fact in request.facts]
        used = [
            substitutes.get(get_text(fact)) or substitutes.get(get_value(fact), live[0]) for fact in facts
        ]
        return not all(map(self.criterion.is_passing, used or live[:1]))

    def _evaluate(self, steps: _Attributions) -> Verdict:
        document_key = self.freshness.schema.document if self.freshness else None
        return self.criterion.evaluate(steps, self.question, document_key)

    def _evaluate_answer(self, get_answer: Callable[[], object] | None = None) -> Verdict:
        with self._lock:
            steps = self._attribute_answer(get_answer)
            steps += (_BEST_MATCH_STEP, self._find_best_matches()), (_WITHHELD_STEP, self._withheld)
            return self._evaluate(steps)

    def _evaluate_if_used(self, steps: _Attributions) -> Verdict | None:
        return self._evaluate(steps) if any(evidence for _, evidence in steps) else None

    def _get_embedder(self) -> Embedder | None:
        text_model = self.freshness.text if self.freshness else None
        return self._embedder or (text_model.embed if text_model else None)

    def _score_texts(self, texts: list[str]) -> list[float] | None:
        if (embedder := self._get_embedder()) is None:
            return None
        vectors = embed_normalized(embedder, [self.question, *texts])
        return list(vectors[1:] @ vectors[0])

    def _invalidate(self) -> None:
        self._is_assessed, self._safety = False, {}

    def _has_retrieved(self) -> bool:
        return self._has_searched or any(not context.from_previous_turn for context in self._contexts)

    def _list_evidence(self) -> list[Evidence]:
        self._assess()
        return [item for context in self._contexts for item in context.evidence] + self._withheld

    def _are_all_hits_safe(self) -> bool:
        # An answer can repeat a replaced value, or choose one of two conflicting values, from a passing hit.
        if not (self._contexts and self.criterion.is_default and self._can_check()):
            return not self._contexts
        return all(
            self.criterion.is_passing(item) and not (item.replaced or item.conflicts)
            for item in self._list_evidence()
        )

    def _can_check(self) -> bool:
        if self._has_searched or (self.freshness is not None and self._contexts):
            return True
        return any(any(context.recorded) for context in self._contexts)

    def _find_evidence(self, text: str, metadata: Mapping[str, Any]) -> tuple[Evidence | None, bool]:
        """Return a hit's evidence, if any, and whether a search of this run produced it."""
        entry = self._search_evidence.get(id(metadata.get(METADATA_KEY, metadata)))
        if entry and entry[1].fact.get("text") == text:
            return entry[1], True
        # A splitter or an extractor has copied the metadata or changed the text.
        evidence = parse_evidence(text, metadata)
        return evidence, evidence is not None and evidence.at in self._search_times

    def _assess(self) -> None:
        if self._is_assessed:
            return
        if all(all(context.is_searched) for context in self._contexts):
            for context in self._contexts:
                context.evidence = list(filter(None, context.recorded))
        else:
            hits = [hit for context in self._contexts for hit in context.hits]
            recorded = [item for context in self._contexts for item in context.recorded]
            assessed = iter(assess_hits(hits, recorded, self.freshness, self.as_of, self.question))
            for context in self._contexts:
                context.update_evidence(list(islice(assessed, len(context.hits))), self.as_of is not None)
            for output in self.outputs:
                output.attributions = None
        self._is_assessed = True

    def _find_best_matches(self) -> list[Evidence]:
        """Return the best matches of the active contexts after which no step used any fact."""
        prompt = self.outputs[-1].prompt if self.outputs else ""
        start = max((item.context_count for item in self.outputs if any(item.attributions or ())), default=0)
        contexts = [context for context in self._contexts[start:] if context.is_active]
        return [item for context in contexts for item in context.find_best_matches(prompt)]

    def _attribute_answer(self, get_answer: Callable[[], object] | None) -> _Attributions:
        has_output = any(item.context_count == len(self._contexts) and item.steps for item in self.outputs)
        if get_answer and not has_output and (answer := get_answer()) is not None:
            self.record_output(answer)
        return self._attribute_outputs()

    def _attribute_outputs(self) -> _Attributions:
        self._assess()
        steps: _Attributions = []
        for index, output in enumerate(self.outputs):
            if output.attributions is None:
                output.attributions = self._attribute(output, index)
            steps += zip(output.steps, output.attributions, strict=True)
        return steps

    def _attribute(self, output: ModelOutput, output_index: int) -> list[list[Evidence]]:
        # A hit that was retrieved again counts with its latest evidence; of equal texts, the most valid.
        visible = {
            (context.hits[index][0], number): (context, index)
            for context in self._contexts[: output.context_count]
            for index, number in sorted(
                context.find_visible_hits(output.prompt, output_index),
                key=lambda hit: context.evidence[hit[0]].validity,
            )
        }
        latest = {text: hit for (text, _), hit in visible.items()}
        fetched = {get_text(fact) for refresh in self.refreshed for fact in refresh.facts}
        hits = [
            latest[text] if text in fetched or hit[0].from_previous_turn else hit
            for (text, _), hit in visible.items()
        ]
        return find_used_evidence(
            output.steps,
            [context.evidence[index] for context, index in hits],
            self.criterion.is_passing,
            numbers=[number for _, number in visible],
            question=self.question,
            embedder=self._get_embedder(),
        )
