"""Instrumentation: the handlers that feed the current recorder, `ValidityHandler` and `VerdictEvent`."""

import threading
from contextlib import ExitStack
from functools import lru_cache
from inspect import BoundArguments
from typing import Any, Self

from llama_index.core.base.base_retriever import BaseRetriever
from llama_index.core.base.llms.base import BaseLLM
from llama_index.core.base.response.schema import AsyncStreamingResponse, StreamingResponse
from llama_index.core.callbacks import CBEventType
from llama_index.core.callbacks.base_handler import BaseCallbackHandler
from llama_index.core.instrumentation.event_handlers import BaseEventHandler
from llama_index.core.instrumentation.events import BaseEvent
from llama_index.core.instrumentation.events.llm import LLMChatEndEvent, LLMCompletionEndEvent
from llama_index.core.instrumentation.span_handlers import NullSpanHandler
from llama_index.core.postprocessor.types import BaseNodePostprocessor
from llama_index.core.response_synthesizers import BaseSynthesizer
from llama_index_instrumentation import get_dispatcher

from perishable.errors import SetupError
from perishable.guard.policy import Observer
from perishable.guard.session import Session
from perishable.guard.verdict import Verdict
from perishable_llamaindex.recorder import Recorder, Span, current_span, get_message_output, get_recorder

# A model that is called inside one of these is part of a search, not of the answer.
_SEARCH_TYPES = (BaseRetriever, BaseNodePostprocessor)
_install_lock = threading.Lock()
_dispatcher = get_dispatcher(__name__)


class VerdictEvent(BaseEvent):
    """Dispatched once per guarded run. `verdict` is `Verdict.to_json(steps=False)`, without the answer."""

    verdict: dict[str, Any]

    @classmethod
    def class_name(cls) -> str:
        return "VerdictEvent"


def report_run(session: Session) -> dict[str, Any]:
    """Dispatch the result of `session.report_verdict` as a `VerdictEvent`, and return it."""
    session.report_verdict()
    _dispatcher.event(VerdictEvent(verdict=session.summary))
    return session.summary


class ValidityHandler(Observer):
    """Records the run inside its `with` block and gives its verdict, without changing the answer.

    `as_of` is the time that searches answer for. The other arguments are those of `guard`.
    """

    _recorder: Recorder | None = None
    _exit_stack: ExitStack | None = None

    def __enter__(self) -> Self:
        if self._exit_stack:
            raise SetupError("This ValidityHandler is recording another run. Give each run its own.")
        install_handlers()
        self._exit_stack, self._recorder = ExitStack(), Recorder(self._policy.create_trace(as_of=self._as_of))
        self._exit_stack.enter_context(self._recorder.activate())
        return self

    def __exit__(self, *error: object) -> None:
        if exit_stack := self._exit_stack:
            self._exit_stack = None
            exit_stack.close()

    @property
    def verdict(self) -> Verdict:
        """The verdict on the latest block. Read a stream to its end first."""
        if self._recorder is None:
            raise SetupError(
                "Nothing was recorded. Run the query inside `with ValidityHandler() as handler:`."
            )
        self._recorder.flush()
        return self._recorder.trace.check_answer()


@lru_cache(maxsize=256)
def _get_role(instance_type: type) -> type | None:
    """Return the base class that tells what a span does. Cached, since `issubclass` on these is slow."""
    return next(
        (role for role in (BaseSynthesizer, *_SEARCH_TYPES, BaseLLM) if issubclass(instance_type, role)), None
    )


class _SpanHandler(NullSpanHandler):
    """Records a synthesizer's nodes, since no event carries the result of the postprocessors."""

    def span_enter(
        self, id_: str, bound_args: BoundArguments, instance: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        if (recorder := get_recorder()) is None:
            return
        arguments, role = bound_args.arguments, _get_role(instance.__class__)
        if not recorder.trace.question:
            recorder.trace.question = str(arguments.get("str_or_query_bundle", ""))
        if role is BaseSynthesizer and "nodes" in arguments:
            nodes = arguments["nodes"]
            if arguments.get("additional_source_nodes") is not None:
                # The nodes without metadata are answers to sub-questions, which were recorded as steps.
                nodes = [hit for hit in nodes if hit.node.metadata]
            current_span.set(Span(id_, current_span.get(), recorder.record_prompt(nodes)))
        elif role in _SEARCH_TYPES:
            current_span.set(Span(id_, current_span.get(), None))
        elif recorder.before_model and role is BaseLLM:
            _add_handler(instance.callback_manager.handlers, _EarlyStopHandler)

    def span_exit(
        self, id_: str, bound_args: BoundArguments, instance: Any = None, result: Any = None, **kwargs: Any
    ) -> None:
        span, recorder = current_span.get(), get_recorder()
        if span is None or span.id != id_ or recorder is None:
            return
        current_span.set(span.parent)
        if isinstance(result, StreamingResponse):
            result.response_gen = recorder.wrap_tokens(result.response_gen, span)
        elif isinstance(result, AsyncStreamingResponse):
            result.response_gen = recorder.awrap_tokens(result.response_gen, span)
        elif span.parent is None and span.prompt is None and result is not None:
            recorder.add_pending_nodes(result, bound_args.arguments.get("nodes", ()))

    def span_drop(self, id_: str, bound_args: BoundArguments, *args: Any, **kwargs: Any) -> None:
        self.span_exit(id_, bound_args)


class _OutputHandler(BaseEventHandler):
    def handle(self, event: BaseEvent, **kwargs: Any) -> None:
        recorder, span = get_recorder(), current_span.get()
        if recorder is None or (span and span.prompt is None):
            return
        if isinstance(event, LLMChatEndEvent) and event.response:
            output = get_message_output(event.response.message)
        elif isinstance(event, LLMCompletionEndEvent):
            output = event.response.text
        else:
            return
        if span:
            recorder.record_output(output, span.prompt)
        else:
            recorder.add_pending_output(output)


class _EarlyStopHandler(BaseCallbackHandler):
    """For `stop_early`. Instrumentation swallows errors, so only a model's own callbacks can stop it."""

    def __init__(self) -> None:
        super().__init__([kind for kind in CBEventType if kind is not CBEventType.LLM], list(CBEventType))

    def on_event_start(self, *args: Any, **kwargs: Any) -> str:
        if (recorder := get_recorder()) and recorder.before_model:
            recorder.before_model()
        return ""

    def _ignore_event(self, *args: Any, **kwargs: Any) -> None:
        pass

    on_event_end = start_trace = end_trace = _ignore_event


def install_handlers() -> None:
    """Add the handlers to the root dispatcher, once. They ignore runs that are not being recorded."""
    root = get_dispatcher()
    _add_handler(root.span_handlers, _SpanHandler)
    _add_handler(root.event_handlers, _OutputHandler)


def _add_handler(handlers: list[Any], handler_type: type) -> None:
    with _install_lock:
        if handler_type not in map(type, handlers):
            handlers.append(handler_type())
