"""A lifespan and a middleware for ASGI applications, such as those of FastAPI and Starlette."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable, MutableMapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any, TypeAlias

from forebay.async_batcher import AsyncBatcher
from forebay.batched_calls import BaseBatched, batcher_behind
from forebay.batcher import Batcher
from forebay.integrations.backpressure import answer_to, check_retry_after
from forebay.model.checks import checks_switches
from forebay.model.options import DEFAULT_TIMEOUT
from forebay.waiting import TaskWaiter, seconds_allowed

__all__ = ["Backpressure", "lifespan"]

Message: TypeAlias = MutableMapping[str, Any]
Receive: TypeAlias = Callable[[], Awaitable[Message]]
Send: TypeAlias = Callable[[Message], Awaitable[None]]
App: TypeAlias = Callable[[Message, Receive, Send], Awaitable[None]]


@checks_switches
def lifespan(
    *batchers: Batcher[Any] | AsyncBatcher[Any] | BaseBatched[Any, Any],
    timeout: float | None = None,
    close: bool = True,
) -> Callable[..., AbstractAsyncContextManager[None]]:
    """Start `batchers` with the application and drain them at its end: `FastAPI(lifespan=lifespan(events))`.

    They are closed in the order given, so one may feed the next, and all are closed even if one raises.

    Args:
        timeout: For each `close`.
        close: False only flushes, for an application that is started again in one process, as in tests.
    """
    seconds_allowed(timeout)
    for batcher in batchers:
        if not isinstance(batcher, Batcher | AsyncBatcher | BaseBatched):
            raise ValueError(
                f"a {type(batcher).__name__} is not a batcher; write FastAPI(lifespan=lifespan(batcher))"
            )
    if not close and timeout is None:
        timeout = DEFAULT_TIMEOUT

    @asynccontextmanager
    async def run(app: object = None) -> AsyncIterator[None]:
        async with AsyncExitStack() as shutdown:
            for batcher in map(batcher_behind, reversed(batchers)):
                shutdown.push_async_callback(_call, batcher, "close" if close else "flush", timeout)
                await _call(batcher, "start")
            yield

    return run


async def _call(batcher: Batcher[Any] | AsyncBatcher[Any], method: str, *args: object) -> None:
    """Call a batcher's method. That of a `Batcher` blocks, so it runs on a thread."""
    call = partial(getattr(batcher, method), *args)
    await (call() if isinstance(batcher, AsyncBatcher) else TaskWaiter().offload(call))


class Backpressure:
    """Answers 429 to a request that raises `Full` and 503 to one that raises `Closed`, with `Retry-After`.

    The body is JSON. Its `accepted` says how many items of a `put_many` got in, and must not be sent again.

    Args:
        retry_after: The seconds that clients are asked to wait.
    """

    def __init__(self, app: App, *, retry_after: float = 1) -> None:
        self.app = app
        self._retry_after = check_retry_after(retry_after)

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        response = _DelayedResponse(send)
        try:
            await self.app(scope, receive, response.send)
        except Exception as error:
            if response.started or (answer := answer_to(error, self._retry_after)) is None:
                await response.send_delayed()
                raise
            headers = [(name.lower().encode(), value.encode()) for name, value in answer.headers.items()]
            await send({"type": "http.response.start", "status": answer.status.value, "headers": headers})
            return await send({"type": "http.response.body", "body": answer.body})
        return await response.send_delayed()


class _DelayedResponse:
    """Passes a response on, but delays a 500 that is not streamed until the application has returned.

    A Starlette application sends its own 500 first, and only then raises the exception that caused it. By
    then it would be too late to answer 429 instead.
    """

    def __init__(self, send: Send) -> None:
        self.started = False
        self._send = send
        self._delayed: list[Message] = []

    async def send(self, message: Message) -> None:
        is_part_of_500 = message.get("status") == 500 or (self._delayed and not message.get("more_body"))
        if is_part_of_500 and not self.started:
            self._delayed.append(message)
        else:
            await self.send_delayed()
            self.started = True
            await self._send(message)

    async def send_delayed(self) -> None:
        while self._delayed:
            await self._send(self._delayed.pop(0))
