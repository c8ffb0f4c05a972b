"""Generators that yield their I/O calls, so that one implementation serves sync and async callers."""

import asyncio
from collections.abc import Awaitable, Callable, Generator
from functools import partial
from typing import Any

type Call = tuple[Callable[[], Any], Callable[[], Awaitable[Any]]]
"""The sync and the async variant of one call."""
type Calls[R] = Generator[Call, Any, R]
"""Yields calls, is sent each one's result or thrown its error, and returns an `R`."""


def call_io[R](
    function: Callable[..., R],
    async_function: Callable[..., Awaitable[R]] | None,
    /,
    *args: Any,
    **kwargs: Any,
) -> Calls[R]:
    """Return the result of the variant that the driver selects. Without an async one, call `function`."""
    if async_function is None:
        return function(*args, **kwargs)
    result: R = yield partial(function, *args, **kwargs), partial(async_function, *args, **kwargs)
    return result


def run_calls[R](calls: Calls[R]) -> R:
    """Run the sync variant of each call, and return the generator's result."""
    is_done, value = _resume_generator(calls.send, None)
    while not is_done:
        try:
            response = value[0]()
        except Exception as error:
            is_done, value = _resume_generator(calls.throw, error)
        else:
            is_done, value = _resume_generator(calls.send, response)
    result: R = value
    return result


async def arun_calls[R](calls: Calls[R]) -> R:
    """Await the async variant of each call. The generator runs in a thread, since it may block."""
    is_done, value = await asyncio.to_thread(_resume_generator, calls.send, None)
    while not is_done:
        try:
            response = await value[1]()
        except Exception as error:
            is_done, value = await asyncio.to_thread(_resume_generator, calls.throw, error)
        else:
            is_done, value = await asyncio.to_thread(_resume_generator, calls.send, response)
    result: R = value
    return result


def _resume_generator(resume: Callable[[Any], Any], argument: Any) -> tuple[bool, Any]:
    """Return `(False, call)` or `(True, result)`. `StopIteration` cannot pass through a future."""
    try:
        return False, resume(argument)
    except StopIteration as stop:
        return True, stop.value
