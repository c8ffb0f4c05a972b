"""How a search finds the guarded run that it is part of, and the caller's `as_of`."""

from typing import Any

from langchain_core.callbacks import BaseCallbackHandler, BaseCallbackManager
from langchain_core.runnables import RunnableConfig, ensure_config

from perishable.retrieval.run import Run


class RunHandler(BaseCallbackHandler):
    """A handler that searches call directly. Unlike a custom event, such a call reaches no client."""

    def get_run(self, run_id: Any) -> Run | None:
        """Return the guarded run that the LangChain run `run_id` is part of."""
        raise NotImplementedError


def get_run(callbacks: Any) -> Run | None:
    """Return the guarded run of a run manager, callback manager or handler list. None means the caller's."""
    callbacks = callbacks or ensure_config().get("callbacks")
    run_id = getattr(callbacks, "run_id", None) or getattr(callbacks, "parent_run_id", None)
    handlers = getattr(callbacks, "handlers", callbacks) or ()
    runs = (handler.get_run(run_id) for handler in handlers if isinstance(handler, RunHandler))
    return next(filter(None, runs), None)


def get_as_of(callbacks: Any) -> Any:
    """Return `as_of` from the run's metadata, which LCEL passes on although it drops keyword arguments."""
    metadata = getattr(callbacks, "metadata", None)
    return (ensure_config()["metadata"] if metadata is None else metadata).get("as_of")


def get_manager(config: RunnableConfig) -> BaseCallbackManager:
    """Return the callback manager of a config that belongs to a running runnable."""
    manager = config["callbacks"]
    assert isinstance(manager, BaseCallbackManager)
    return manager
