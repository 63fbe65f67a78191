"""Publishing to NATS JetStream, on nats-py."""

from __future__ import annotations

import asyncio
import json
import re
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias

from forebay.errors import Broken, Refusal, SinkError, Unavailable
from forebay.model.batch import Results
from forebay.model.traits import built_in
from forebay.rows import snapshot
from forebay.sinks import messages
from forebay.sinks.connections import Connections, driver
from forebay.sinks.nats.endpoint import NATSEndpoint, disconnect
from forebay.waiting import start_thread

_Message: TypeAlias = tuple[bytes, str]

_SUBJECT = re.compile(r"[^\s.*>]+(\.[^\s.*>]+)*")
_HEADER_FRAME = len("NATS/1.0\r\nNats-Msg-Id: \r\n\r\n")
_TOO_BIG_FOR_STREAM = {10054, 10097}
_QUICK_REPLY = 2.0
"""The most seconds spent on a question that a healthy server answers at once."""


@built_in
class NATS:
    """Publishes each row to `subject` as one JSON message, and waits for a stream to acknowledge it.

    The message's `Nats-Msg-Id` is the item's identity, so the stream drops a resend that comes within its
    duplicate window. An item's result is its sequence number in the stream.

    Args:
        url: `nats://user:password@host:port,host:port`, with `tls://` to insist on TLS.
        timeout: The longest wait to connect, or for a batch's acknowledgements, in seconds.
        options: More arguments for `nats.connect`, such as `tls` or `user_credentials`.
    """

    snapshot = staticmethod(snapshot)
    items_cause_server_errors = False

    def __init__(
        self,
        url: str,
        subject: str,
        *,
        timeout: float = messages.TIMEOUT,
        options: dict[str, Any] | None = None,
    ) -> None:
        endpoint = NATSEndpoint(url, subject, options)
        if not isinstance(subject, str) or not _SUBJECT.fullmatch(subject):
            raise ValueError(f"subject must be words joined by dots, with no space, * or >, not {subject!r}")
        self.name = endpoint.name
        self._subject = subject
        timeout = messages.check_timeout(timeout)
        self._sessions = Connections(partial(_Session, endpoint, subject, timeout))

    def __repr__(self) -> str:
        return f"<NATS {self.name}>"

    def __call__(self, batch: Sequence[Any]) -> Results:
        batch = messages.as_batch(batch)
        return messages.deliver(zip(batch, messages.labels(batch), strict=True), self._pack, self._send)

    def close(self) -> None:
        self._sessions.close()

    def _pack(self, labelled: tuple[Any, str]) -> _Message:
        # A stream compares ids across its subjects, and one item may be meant for two of them.
        return messages.encode(labelled[0]), f"{self._subject}:{labelled[1]}"

    def _send(self, messages: list[_Message]) -> list[Any]:
        with self._sessions.borrow() as session:
            return session.publish(messages)


class _Loop(asyncio.SelectorEventLoop):
    async def getaddrinfo(self, host: Any, port: Any, **hints: Any) -> Any:
        # The default resolver needs a thread, which cannot be had while the interpreter exits.
        return socket.getaddrinfo(host, port, **hints)


def _wait_for_other_loop() -> None:
    """Green threads share one real thread, on which only one event loop can run at a time."""
    with suppress(RuntimeError):  # no loop is running
        while isinstance(asyncio.get_running_loop(), _Loop):
            time.sleep(0.001)


class _Session:
    """A connection with its own event loop, which runs only during a call and on the caller's thread."""

    def __init__(self, endpoint: NATSEndpoint, subject: str, timeout: float) -> None:
        self._nats = driver("nats", "nats")
        self._endpoint, self._name = endpoint, endpoint.name
        self._subject, self._timeout = subject, timeout
        self._runner = asyncio.Runner(loop_factory=_Loop)
        self._client: Any = None
        self._replies: asyncio.Queue[Any] = asyncio.Queue()
        self._ping: asyncio.Task[None] | None = None

    def publish(self, messages: list[_Message]) -> list[Any]:
        _wait_for_other_loop()
        return self._runner.run(self._publish(messages))

    def close(self) -> None:
        if getattr(asyncio._get_running_loop(), "_thread_id", None) == threading.get_ident():
            # A dropped sink can be collected inside a running loop, and waiting here would block that loop.
            start_thread(self.close, "forebay-close")
            return
        _wait_for_other_loop()
        try:
            self._runner.run(self._disconnect())
        finally:
            self._runner.close()

    async def _publish(self, messages: list[_Message]) -> list[Any]:
        if not await self._still_connected():
            await self._connect()
        outcomes: dict[int, Any] = {}
        try:
            async with asyncio.timeout(self._timeout):
                await self._exchange(messages, outcomes)
        except (self._nats.errors.Error, OSError) as error:
            lost = self._endpoint.failure(error, maybe_written=True)
            if isinstance(lost, Broken):
                raise lost from None
            if isinstance(error, TimeoutError) and not outcomes:
                # A plain subscriber keeps the server from saying that nothing is listening.
                await self._require_stream(presumed=True)
            await self._disconnect()
            return [outcomes.get(place, lost) for place in range(len(messages))]
        if None in outcomes.values():
            await self._require_stream(presumed=False)
        leaderless = Unavailable(f"the stream behind {self._name} is not taking messages yet")
        return [leaderless if outcomes[place] is None else outcomes[place] for place in range(len(messages))]

    async def _exchange(self, messages: list[_Message], outcomes: dict[int, Any]) -> None:
        """Send them all, then fill `outcomes` from the replies, with None where nothing was listening."""
        client, inbox = self._client, self._client.new_inbox()
        subscription = await client.subscribe(f"{inbox}.*", cb=self._replies.put, pending_msgs_limit=0)
        for place, (data, label) in enumerate(messages):
            # The driver leaves the header out of its own check, and the server would hang up.
            if len(data) + len(label.encode()) + _HEADER_FRAME > client.max_payload:
                message = f"the row is over the server's max_payload of {client.max_payload}"
                outcomes[place] = Refusal(message, code="size")
            else:
                await client.publish(self._subject, data, f"{inbox}.{place}", {"Nats-Msg-Id": label})
            if asyncio.current_task().cancelling():  # type: ignore[union-attr]
                raise asyncio.CancelledError  # the driver swallows the timeout while it waits to flush
        while len(outcomes) < len(messages):
            reply = await self._replies.get()
            if isinstance(reply, Exception):
                raise reply
            prefix, _, place = reply.subject.rpartition(".")
            if prefix == inbox and not isinstance(outcome := self._outcome(reply), _ForeignReply):
                outcomes[int(place)] = outcome
        await subscription.unsubscribe()

    def _outcome(self, reply: Any) -> Any:
        if reply.headers and reply.headers.get("Status") == "503":
            return None
        with suppress(ValueError):
            match json.loads(reply.data):
                case {"error": {"code": int(status), "description": str(text)} as error}:
                    kind: type[SinkError] = Unavailable if status >= 500 or status == 429 else Broken
                    code = str(number if isinstance(number := error.get("err_code"), int) else status)
                    if number in _TOO_BIG_FOR_STREAM:
                        return Refusal(f"the row is too large for the stream behind {self._name}", code=code)
                    return kind(f"{self._name}: JetStream error {code}", code=code, detail=text)
                case {"stream": str(), "seq": int(sequence)}:
                    return sequence
        return _ForeignReply()

    async def _require_stream(self, *, presumed: bool) -> None:
        """Tell a missing stream from one that is electing a leader. `presumed` stands if the server won't."""
        exists = presumed
        try:
            await self._client.jetstream(timeout=_QUICK_REPLY).find_stream_name_by_subject(self._subject)
            exists = True
        except self._nats.js.errors.NotFoundError:
            exists = False
        except self._nats.js.errors.APIError as error:
            exists = error.err_code == 10008  # JetStream is enabled, but unavailable for now
        except (self._nats.errors.Error, OSError):
            exists = presumed or "permissions violation" not in str(self._client.last_error)
        if not exists:
            raise Broken(f"no JetStream stream takes {self._name}; add a stream with that subject")

    async def _still_connected(self) -> bool:
        # While this loop stands idle nothing answers the server's pings, so the server may have hung up.
        if self._client is None:
            return False
        self._ping = asyncio.create_task(self._client.flush(min(self._timeout, _QUICK_REPLY)))
        (error,) = await asyncio.gather(self._ping, return_exceptions=True)
        if error is None and self._client.is_connected:
            return True
        await self._disconnect()
        return False

    async def _connect(self) -> None:
        replies = self._replies = asyncio.Queue()

        def on_failure(error: Exception) -> None:
            replies.put_nowait(error)
            if self._ping is not None:
                self._ping.cancel()  # the driver would leave the ping to time out

        self._client = await self._endpoint.connect(self._timeout / len(self._endpoint.servers), on_failure)

    async def _disconnect(self) -> None:
        client, self._client = self._client, None
        if client is not None:
            await disconnect(client)


class _ForeignReply:
    """A reply from some other subscriber to the subject, which proves nothing."""
