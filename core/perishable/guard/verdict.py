"""Verification of reasoning steps against the evidence that they used."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import cached_property, partial
from html import escape
from itertools import filterfalse
from operator import attrgetter
from textwrap import shorten
from typing import TYPE_CHECKING, Any, NamedTuple

from perishable.errors import PerishableError, require_extra
from perishable.evidence.record import Evidence, get_text
from perishable.evidence.settings import Threshold, Thresholds
from perishable.facts.values import sanitize_text
from perishable.guard.requests import Request, build_requests

DEFAULT_FORMULA = "always(validity >= threshold)"
VERDICT_KEY = "verdict"  # the metadata key of `Verdict.to_json(steps=False)` in a response or message
_ABSTENTION = "I cannot answer that from facts that are known to be current."
_CAVEAT = "Note: this answer may be out of date."
_MAX_EXPLANATION_COUNT = 3
_TABLE_HEADER = ("step", "margin", "reasoning", "evidence", "status", "validity")
_DEFERRED_FIELDS = ("steps", "robustness", "confidence_bound")


class Step(NamedTuple):
    """A reasoning step that used evidence. `margin` is the minimum of validity minus threshold over it."""

    text: str
    evidence: Sequence[Evidence]
    validity: float
    margin: float

    def to_json(self) -> dict[str, Any]:
        """Return the text, margin and evidence as JSON values."""
        evidence = [{"text": get_text(item.fact), **item.to_json()} for item in self.evidence]
        return {"text": self.text, "margin": self.margin, "evidence": evidence}


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """The result of checking an answer. `str()` gives a table of its steps; `repr()` omits them.

    Attributes:
        ok: Whether the answer may be given.
        robustness: The robustness of the formula over the steps. A negative value is a violation.
        confidence_bound: The minimum validity used, which is an upper bound on the answer's confidence.
        steps: The steps that used evidence. Their text may be a rejected answer.
        formula: The formula that was evaluated.
        checked: False for a turn that needed no evidence, which passes.
        notes: Further diagnostics, such as why a fetch failed.
    """

    ok: bool
    robustness: float
    confidence_bound: float
    steps: list[Step] = field(default_factory=list, repr=False)
    formula: str = DEFAULT_FORMULA
    checked: bool = True
    notes: tuple[str, ...] = ()
    _build_requests: Callable[[], list[Request]] = field(default=list, repr=False, compare=False)

    @classmethod
    def make_unchecked(cls) -> Verdict:
        """Return the verdict for a turn that needed no evidence."""
        return cls(ok=True, robustness=math.inf, confidence_bound=1.0, checked=False)

    @classmethod
    def defer(cls, evaluate: Callable[[], Verdict]) -> Verdict:
        """Return a passing verdict that calls `evaluate` when its steps or figures are first read."""
        verdict = object.__new__(cls)
        vars(verdict).update(ok=True, _evaluate=evaluate)
        return verdict

    def __getstate__(self) -> dict[str, Any]:
        if evaluate := vars(self).get("_evaluate"):
            exact = evaluate()
            vars(self).update({name: getattr(exact, name) for name in _DEFERRED_FIELDS}, _evaluate=None)
        return vars(self)

    if not TYPE_CHECKING:  # a type checker would accept every attribute name

        def __getattr__(self, name):
            return self.__getstate__()[name] if name in _DEFERRED_FIELDS else self.__getattribute__(name)

    @cached_property
    def reacquire(self) -> list[Request]:
        """One request per failing concept or document, lowest validity first."""
        return self._build_requests()  # on demand, since checks during a run read only `ok`

    @property
    def signal(self) -> list[float]:
        """The minimum validity of each step that used evidence."""
        return [step.validity for step in self.steps]

    @property
    def reason(self) -> str | None:
        """The `reason` of the first request, or None if the answer passes."""
        return self.reacquire[0].reason if self.reacquire else None

    @property
    def message(self) -> str:
        """Plain sentences for the person who asked. For a failing answer, this is the abstention."""
        if not self.checked:
            return "The answer used no retrieved facts, so nothing was checked."
        if self.ok:
            return f"The answer passes, with a confidence of at most {self.confidence_bound:.2f}."
        return f"{_ABSTENTION} {self._format_explanations()}"

    @property
    def caveat(self) -> str:
        """The dated note that `on_stale="caveat"` appends to a failing answer. Empty if the answer passes."""
        return "" if self.ok else f"{_CAVEAT} {self._format_explanations()}"

    @property
    def details(self) -> str:
        """The diagnosis for a developer: each request with its validity and hint, then the notes."""
        if self.ok:
            return self.message
        return "\n".join([_ABSTENTION, *(f"- {request}" for request in self.reacquire), *self.notes])

    def to_json(self, *, steps: bool = True) -> dict[str, Any]:
        """Return JSON values. With `steps=False` they hold no rejected answer and no failing value."""
        summary = {
            "ok": self.ok,
            "checked": self.checked,
            "robustness": self.robustness if math.isfinite(self.robustness) else None,
            "confidence_bound": self.confidence_bound,
            "signal": self.signal,
            "formula": self.formula,
            "message": self.message,
            "details": self.details,
            "reacquire": [request.to_json(value=steps) for request in self.reacquire],
        }
        return summary | {"steps": [step.to_json() for step in self.steps]} if steps else summary

    def plot(self, axes: Any = None) -> Any:
        """Draw the signal against its threshold on matplotlib `axes`, and return the axes."""
        with require_extra("report"):
            import matplotlib.pyplot as plt
            from matplotlib.ticker import MaxNLocator

        axes = plt.subplots(figsize=(6, 3), layout="constrained")[1] if axes is None else axes
        axes.plot(range(1, len(self.steps) + 1), self.signal, marker="o", label="validity")
        thresholds = [step.validity - step.margin for step in self.steps]
        edges = [index + 0.5 for index in range(len(self.steps) + 1)]
        axes.stairs(thresholds, edges, baseline=None, color="tab:red", linestyle="--", label="threshold")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.set(xlabel="step", ylim=(-0.05, 1.05), title=self._format_title())
        axes.legend()
        return axes

    def __str__(self) -> str:
        rows = self._build_table()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows)
        return "\n".join([self._format_title(), *lines, *map(sanitize_text, self.details.splitlines())])

    def _repr_html_(self) -> str:
        cell = '<td style="text-align:left">{}</td>'
        rows = ("".join(cell.format(escape(text)) for text in row) for row in self._build_table())
        table = "".join(f"<tr>{row}</tr>" for row in rows)
        title, footer = escape(self._format_title()), escape(self.details)
        return f"<div><strong>{title}</strong><table>{table}</table><pre>{footer}</pre></div>"

    def _format_explanations(self) -> str:
        sentences = list(dict.fromkeys(request.format_explanation() for request in self.reacquire))
        if len(sentences) > _MAX_EXPLANATION_COUNT:
            sentences[_MAX_EXPLANATION_COUNT:] = ["Other information also needs to be checked."]
        return " ".join(sentences)

    def _format_title(self) -> str:
        result = f"{'PASS' if self.ok else 'FAIL'}: {self.formula}, robustness {self.robustness:+.2f}"
        return result if self.checked else "UNCHECKED"

    def _build_table(self) -> list[list[str]]:
        rows: list[Sequence[str]] = [_TABLE_HEADER] if self.steps else []
        for number, step in enumerate(self.steps, 1):
            for index, item in enumerate(step.evidence):
                step_cells = ("", "", "") if index else (str(number), f"{step.margin:+.2f}", step.text)
                rows.append((*step_cells, get_text(item.fact), item.label, f"{item.validity:.2f}"))
        return [[shorten(sanitize_text(cell[:300]), 44, placeholder="...") for cell in row] for row in rows]


class StaleEvidenceError(PerishableError):
    """An answer rested on facts that did not pass. `verdict` lists them and what to fetch."""

    def __init__(self, verdict: Verdict) -> None:
        super().__init__(verdict)
        self.verdict = verdict

    def __str__(self) -> str:
        return self.verdict.details


def verify(
    steps: Iterable[Sequence[Evidence]], threshold: Threshold | None = None, formula: str | None = None
) -> Verdict:
    """Check the evidence of each reasoning step with Signal Temporal Logic.

    The default formula has the robustness `min(validity - threshold)` over all evidence used.

    Args:
        steps: The evidence that each step used. A step without evidence is skipped; a run without any fails.
        threshold: The minimum validity that passes, as one number or one per predicate. By default, that
            of the `Freshness` that assessed the evidence.
        formula: A formula over `validity`, `forecast`, `age` (days), `reliability` and `threshold`, each
            the worst value among a step's facts. By default `always(validity >= threshold)`.

    Raises:
        InputError: If the formula or the threshold is invalid.
    """
    return Criterion(threshold, formula).evaluate(("", evidence) for evidence in steps)


class Criterion:
    """A validated formula and its thresholds."""

    def __init__(self, threshold: Threshold | None = None, formula: str | None = None) -> None:
        from perishable.guard.formula import compile_formula  # importing RTAMT also loads ANTLR

        self._arguments = threshold, formula
        self._thresholds = None if threshold is None else Thresholds(threshold)
        self.formula = compile_formula(DEFAULT_FORMULA if formula is None else formula)
        self.is_default = self.formula.text == DEFAULT_FORMULA

    def is_passing(self, evidence: Evidence) -> bool:
        """Return whether an answer that rests only on `evidence` would pass."""
        if not _is_checkable(evidence) or (
            evidence.premises and not all(map(self.is_passing, evidence.premises))
        ):
            return False
        if self.is_default:
            return evidence.validity >= self._get_threshold(evidence)
        return self._compute_robustness([self._build_step("", [evidence])]) >= 0

    def evaluate(
        self,
        attributions: Iterable[tuple[str, Sequence[Evidence]]],
        question: str = "",
        document_key: str | None = None,
    ) -> Verdict:
        """Return the verdict on pairs of a step's text and its evidence. Without any evidence it fails."""
        steps = [self._build_step(text, evidence) for text, evidence in attributions if evidence]
        robustness = self._compute_robustness(steps) if steps else -math.inf
        used = [item for step in steps for item in step.evidence]
        ok = robustness >= 0 and all(map(_is_checkable, used))
        return Verdict(
            ok=ok,
            robustness=robustness,
            confidence_bound=min((step.validity for step in steps), default=0.0),
            steps=steps,
            formula=self.formula.text,
            _build_requests=list if ok else partial(self._build_requests, used, question, document_key),
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Criterion, self._arguments  # a verdict refers to it, and a compiled formula cannot be pickled

    def _build_requests(self, used: list[Evidence], question: str, document_key: str | None) -> list[Request]:
        used = sorted({id(item): item for item in used}.values(), key=_get_checked_validity)
        failing = list(filterfalse(self.is_passing, used)) or used[:1]
        requests = build_requests(failing, self._get_threshold, question, document_key)
        return requests or [Request(text=question, question=question)]

    def _get_threshold(self, evidence: Evidence) -> float:
        if self._thresholds is None:
            return evidence.threshold
        return self._thresholds.get_threshold(evidence.fact.get("predicate"), evidence.threshold)

    def _build_step(self, text: str, evidence: Sequence[Evidence]) -> Step:
        validity = margin = math.inf
        for item in evidence:
            if item.premises:
                return self._build_step(text, _flatten_premises(evidence))
            item_validity = _get_checked_validity(item)
            validity = min(validity, item_validity)
            margin = min(margin, item_validity - self._get_threshold(item))
        return Step(text, tuple(evidence), validity, margin)

    def _compute_robustness(self, steps: list[Step]) -> float:
        if self.is_default:
            steps = [min(steps, key=attrgetter("margin"))]  # no other step can change the robustness
        signals = {
            "validity": [step.validity for step in steps],
            # With thresholds by predicate, this makes `validity - threshold` equal to the step's margin.
            "threshold": [step.validity - step.margin for step in steps],
        }
        for name in self.formula.signals - signals.keys():
            if name == "age":
                signals[name] = [max(item.age for item in step.evidence) / timedelta(1) for step in steps]
            else:
                signals[name] = [min(getattr(item, name) for item in step.evidence) for step in steps]
        return self.formula.compute_robustness(signals)


def _flatten_premises(evidence: Sequence[Evidence]) -> list[Evidence]:
    premises = [premise for item in evidence for premise in item.premises]
    return [*(replace(item, premises=()) if item.premises else item for item in evidence), *premises]


def _is_checkable(evidence: Evidence) -> bool:
    """Return False for an unrated fact, and for a hit that may have a newer version in the store."""
    return evidence.curve is not None and not evidence.capped


def _get_checked_validity(evidence: Evidence) -> float:
    """Return the validity, or 0 if it is NaN or the evidence cannot be checked."""
    validity = evidence.validity
    return validity if validity > 0 and _is_checkable(evidence) else 0.0
