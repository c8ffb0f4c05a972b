import asyncio

import pytest


@pytest.fixture(params=["sync", "async"])
def invoke(request):
    """Invokes a runnable, one way and then the other."""
    if request.param == "sync":
        return lambda runnable, *args, **kwargs: runnable.invoke(*args, **kwargs)
    return lambda runnable, *args, **kwargs: asyncio.run(runnable.ainvoke(*args, **kwargs))


@pytest.fixture(params=["sync", "async"])
def stream(request):
    """Streams a runnable into a list, which may be given."""

    def read_stream(runnable, *args, chunk_list=None, **kwargs):
        chunks = [] if chunk_list is None else chunk_list

        async def drain_stream():
            async for chunk in runnable.astream(*args, **kwargs):
                chunks.append(chunk)

        if request.param == "sync":
            for chunk in runnable.stream(*args, **kwargs):
                chunks.append(chunk)
        else:
            asyncio.run(drain_stream())
        return chunks

    return read_stream
