"""A callback handler that gives the verdict on a run without changing its answer."""

from collections.abc import Callable
from functools import cache
from typing import Any
from uuid import UUID

from perishable.errors import SetupError
from perishable.guard.policy import Observer
from perishable.guard.trace import Trace
from perishable.guard.verdict import Verdict
from perishable_langchain.outputs import get_answer
from perishable_langchain.recorder import Recorder, RunNode
from perishable_langchain.turns import get_question, record_input


class ValidityCallback(Observer, Recorder):
    """Records a run and gives its verdict. Pass it in `config={"callbacks": [...]}`.

    For a guarded run, the verdict is the guard's own. `as_of` is the time that searches answer for. The
    other arguments are those of `guard`.
    """

    _last_run: Callable[[], Verdict] | None = None

    @property
    def verdict(self) -> Verdict:
        """The verdict on the run that ended last. Give each of several concurrent runs its own callback."""
        if self._last_run is None:
            raise SetupError('No run has ended yet. Pass the callback in config={"callbacks": [callback]}.')
        return self._last_run()

    def merge_guarded_run(self, run_id: UUID | None, trace: Trace, verdict: Verdict) -> None:
        """Keep the first failing verdict among the guards of a run, or else the last one."""
        if (node := self._get_node(run_id)) and (
            node.root.guard_verdict is None or node.root.guard_verdict.ok
        ):
            node.root.guard_verdict = verdict

    def _create_root(self, run_input: object, metadata: dict[str, Any]) -> RunNode:
        trace = self._policy.create_trace(get_question(run_input), metadata.get("as_of", self._as_of))
        record_input(trace, run_input)
        return RunNode(trace)

    def _end_node(self, run_id: UUID, output: object = None) -> None:
        node = self._nodes.pop(run_id, None)
        if node and node.parent and node.parent.parent is None:
            # Not checked here, since LangChain swallows the errors of a callback.
            trace, verdict = node.trace, node.parent.guard_verdict
            self._last_run = cache(lambda: verdict or trace.check_answer(lambda: get_answer(output)))
