"""Attributes steps to assessed hits, including the values that those hits replaced or conflict with."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from perishable.embedders import Embedder
from perishable.evidence.record import Evidence, get_text, get_value
from perishable.facts.table import Fact
from perishable.facts.values import Scalar, to_scalar
from perishable.guard.attribution import Attributor


def find_used_evidence(
    steps: Sequence[str],
    evidence: Sequence[Evidence],
    is_passing: Callable[[Evidence], bool],
    *,
    numbers: Sequence[int | None],
    question: str,
    embedder: Embedder | None,
) -> list[list[Evidence]]:
    """Return the evidence that each of `steps` depends on. `Attributor` defines the keyword arguments.

    A value that a hit replaced is returned as superseded evidence. A hit that conflicts with other values
    of its concept is returned with validity 0, unless the steps use those values too.
    """
    old_versions = [_build_old_version(item, value) for item in evidence for value in item.replaced]
    if old_versions:  # a question about the past retrieves the old versions themselves
        retrieved_keys = set(map(_get_version_key, evidence))
        old_versions = [item for item in old_versions if _get_version_key(item) not in retrieved_keys]
    candidates = [*evidence, *old_versions]
    # The model was not shown the old versions, so it cannot cite them.
    attributor = Attributor(
        [item.fact for item in evidence]
        + [{**item.fact, "source": None, "id": None} for item in old_versions],
        numbers=[*numbers, *[None] * len(old_versions)],
        question=question,
        embedder=embedder,
        passing=[index for index, item in enumerate(evidence) if is_passing(item)],
        versions=_pair_versions(candidates),
    )
    attributions = attributor.used_by(steps)
    used = {index for indices in attributions for index in indices}
    for index in (index for index in used if candidates[index].conflicts):
        item = candidates[index]
        versions = (candidates[other] for other in used if candidates[other].conflicts)
        if not set(item.conflicts) <= {get_value(version.fact) for version in versions}:
            candidates[index] = replace(item, validity=0.0, forecast=0.0)
    return [[candidates[index] for index in indices] for indices in attributions]


def _pair_versions(evidence: Sequence[Evidence]) -> list[tuple[int, int]]:
    """Return the indices of each replaced unkeyed fact and its successor, whose wording may be unrelated."""
    predicates = (to_scalar(item.fact.get("predicate")) for item in evidence)
    unkeyed = {index: evidence[index] for index, predicate in enumerate(predicates) if predicate is None}
    indices = {get_value(item.fact): index for index, item in unkeyed.items()}
    return [
        (index, indices[item.replaced_by]) for index, item in unkeyed.items() if item.replaced_by in indices
    ]


def _get_version_key(evidence: Evidence) -> tuple[Scalar, ...]:
    fact = evidence.fact
    return to_scalar(fact.get("subject")), to_scalar(fact.get("predicate")), get_value(fact)


def _build_old_version(successor: Evidence, value: Scalar) -> Evidence:
    """Return superseded evidence for a `value` that `successor` replaced: for a passage, its old text."""
    new_value, fact = get_value(successor.fact), {**successor.fact, "text": str(value)}
    if successor.fact.get("value") is not None:
        new_text = get_text(successor.fact)
        is_template = new_text.count(str(new_value)) == 1 and str(value) not in new_text
        fact |= {
            "value": value,
            "text": new_text.replace(str(new_value), str(value)) if is_template else None,
        }
    return replace(
        successor,
        fact=Fact(fact | {"time": None}),  # at the successor's time, a saved copy would conflict with it
        confirmed=None,
        validity=0.0,
        forecast=0.0,
        status="superseded",
        replaced=(),
        replaced_by=new_value,
        conflicts=(),
        premises=(),
    )
