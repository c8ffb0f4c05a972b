"""The options of a guard, which are the same in every framework."""

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict, get_args

from perishable.embedders import Embedder
from perishable.errors import InputError
from perishable.evidence.assessor import Assessor
from perishable.evidence.settings import Threshold
from perishable.guard.fetching import Fetcher, Reacquire
from perishable.guard.trace import Trace
from perishable.guard.verdict import Criterion, Verdict
from perishable.retrieval.run import Refresh
from perishable.shadow import Shadow

logger = logging.getLogger(__name__)

# These tools look a fact up or record a new observation, so they are how an agent replaces a failing fact.
_UNBLOCKED_TOOLS = ("search_facts", "check_fact", "list_stale_facts", "record_fact")

type StaleAction = Literal["abstain", "caveat", "raise", "warn"]
type OnStale = StaleAction | Callable[[Verdict], Any]


class GuardOptions(TypedDict, total=False):
    """The keyword arguments of every guard. `Policy` documents them."""

    on_stale: OnStale
    threshold: Threshold | None
    formula: str | None
    reacquire: Reacquire | None
    max_retries: int
    timeout: float
    cooldown: float
    stop_early: bool
    on_verdict: Callable[[Verdict], object] | None
    freshness: Assessor | None
    embedder: Embedder | None
    shadow: Shadow | None


@dataclass(kw_only=True)
class Policy:
    """A guard's options, validated when the guard is built. Concurrent runs share one instance.

    Attributes:
        on_stale: What to do with a failing answer. "abstain" returns `Verdict.message` in the answer's
            type. "caveat" returns the answer followed by `Verdict.caveat`. "raise" raises
            `StaleEvidenceError`. "warn" returns the answer and issues a warning. A function takes the
            verdict and returns the text of the abstention, or any other value to return.
        threshold, formula: As for `verify`.
        reacquire: A sync or async function from a list of requests to new facts, from which the answer is
            generated again. For a document it may also return "unchanged" or "deleted".
        max_retries: The maximum number of times that an answer is generated again.
        timeout: The seconds to wait for `reacquire`.
        cooldown: The seconds for which the result of `reacquire` is reused for the same failing hit.
        stop_early: Whether to end a run at the first failing step.
        on_verdict: A function that is called with each run's final verdict.
        freshness: Assesses hits that no search assessed during the run, such as a tool's results.
        embedder: Lets attribution recognize paraphrases.
        shadow: If given, answers are left unchanged, and those that would have failed are counted.
    """

    on_stale: OnStale = "abstain"
    threshold: Threshold | None = None
    formula: str | None = None
    reacquire: Reacquire | None = None
    max_retries: int = 1
    timeout: float = 30.0
    cooldown: float = 60.0
    stop_early: bool = False
    on_verdict: Callable[[Verdict], object] | None = None
    freshness: Assessor | None = None
    embedder: Embedder | None = None
    shadow: Shadow | None = None
    criterion: Criterion = field(init=False, repr=False)
    fetcher: Fetcher | None = field(init=False, repr=False, default=None)

    def __post_init__(self) -> None:
        actions = get_args(StaleAction.__value__)
        if not callable(self.on_stale) and self.on_stale not in actions:
            raise InputError(f"on_stale must be one of {actions} or a function, got {self.on_stale!r}.")
        for name in ("max_retries", "timeout", "cooldown"):
            if not getattr(self, name) >= 0:
                raise InputError(f"{name} must be a number of 0 or more, got {getattr(self, name)!r}.")
        self.criterion = Criterion(self.threshold, self.formula)
        if self.stop_early and not self.criterion.formula.is_invariant:
            raise InputError(
                f"stop_early needs a formula that no later step can satisfy, got {self.formula!r}."
            )
        if self.reacquire and self.shadow is None:
            self.fetcher = Fetcher(self.reacquire, self.timeout, self.cooldown)

    @property
    def is_enforcing(self) -> bool:
        """Whether a failing answer is replaced and a failing tool call is blocked."""
        return self.shadow is None and self.on_stale != "warn"

    @property
    def is_buffering(self) -> bool:
        """Whether output may have to be buffered until the verdict."""
        return self.is_enforcing or self.fetcher is not None

    def is_blockable(self, tool_name: str) -> bool:
        """Return whether a call of the tool is blocked if its arguments rest on a failing fact."""
        return self.is_enforcing and tool_name not in _UNBLOCKED_TOOLS

    def create_trace(self, question: str = "", as_of: Any = None, refreshed: Sequence[Refresh] = ()) -> Trace:
        """Return an empty trace that applies these options."""
        return Trace(self.criterion, question, as_of, self.freshness, self.embedder, refreshed)

    def suppress_in_shadow(self) -> AbstractContextManager[None]:
        """Return a context manager that, in shadow mode, counts an error instead of raising it."""
        return self.shadow.suppress_errors() if self.shadow else nullcontext()


class Observer:
    """The base of the handlers that give the verdict on a run without changing its answer.

    `as_of` is the time that searches answer for. The other arguments are those of `Policy`.
    """

    def __init__(
        self,
        *,
        threshold: Threshold | None = None,
        formula: str | None = None,
        as_of: Any = None,
        freshness: Assessor | None = None,
        embedder: Embedder | None = None,
    ) -> None:
        super().__init__()
        self._policy = Policy(threshold=threshold, formula=formula, freshness=freshness, embedder=embedder)
        self._as_of = as_of
