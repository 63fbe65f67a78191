"""Runs a coroutine as an event loop ends, which is an async sink's last chance to write.

asyncio has no hook for that moment. But after `asyncio.run` has cancelled every task, it closes each
asynchronous generator that is suspended, and waits for it. So one is left suspended for the purpose.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import suppress


class LoopEnd:
    """Owns that generator, which a loop refers to only weakly. It needs no lock."""

    def __init__(self, last_work: Callable[[], Awaitable[object]]) -> None:
        self._last_work = last_work
        self._loop: asyncio.AbstractEventLoop | None = None
        self._generator: AsyncGenerator[None, None] | None = None

    def watch(self, loop: asyncio.AbstractEventLoop) -> None:
        """Watch `loop` in place of any other. Any thread may call it."""
        if loop is not self._loop:
            self._loop = loop
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self._begin)

    def stop(self) -> None:
        generator, self._generator = self._generator, None
        if generator is not None:
            with suppress(RuntimeError, ValueError):  # a generator that is running will end by itself
                _step(generator)

    def _begin(self) -> None:
        self.stop()
        self._generator = generator = self._suspend()
        _step(generator)

    async def _suspend(self) -> AsyncGenerator[None, None]:
        try:
            yield
        except GeneratorExit:
            await self._last_work()


def _step(generator: AsyncGenerator[None, None]) -> None:
    with suppress(StopIteration, StopAsyncIteration):
        generator.asend(None).send(None)
