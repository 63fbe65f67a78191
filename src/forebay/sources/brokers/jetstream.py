"""A connection to JetStream, and the durable consumer that a group's workers share."""

from __future__ import annotations

import asyncio
import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from forebay.errors import Broken, Unavailable
from forebay.sinks.connections import driver
from forebay.sinks.nats.endpoint import NATSEndpoint, disconnect
from forebay.sources.brokers.source import TIMEOUT, stream_name

NAME = re.compile(r"[^\s.*>/\\]+")
"""Of a stream or a consumer."""

_NO_CONSUMER, _NO_STREAM, _NOT_ENABLED = 10014, 10059, (10039, 10076)

# After a restart, a server with no cluster reports a stream's last update as its creation. So the real time
# of creation is stored with the consumer.
_CREATED_NOTE = "forebay's note, not to be copied to another consumer: the stream was created at "

# Each setting that would lose messages or keep workers from sharing them, with what is wrong with it.
_UNFIT: list[tuple[Callable[[Mapping[str, Any]], object], str]] = [
    (lambda config: config.get("deliver_subject"), "is a push consumer"),
    (lambda config: config.get("ack_policy") != "explicit", "does not have explicit acknowledgement"),
    (lambda config: config.get("max_deliver", -1) > 0, "gives up on a message after max_deliver tries"),
    (lambda config: config.get("headers_only"), "delivers only headers"),
]


class Consumer(NamedTuple):
    stream: str
    created: str
    config: Mapping[str, Any]
    identity: str
    """The same for all of the group's workers, and different for a stream that is made anew."""
    delivered: tuple[int, int] | None = None
    """The number of its last delivery, and that message's sequence. None if it skips some by design."""


class JetStream:
    """One client, which never reconnects: its owner makes another. Errors are `Unavailable` or `Broken`.

    Attributes:
        error: The first error that the server or the driver reported.
        wakeup: Set when there is an error.
    """

    def __init__(self, endpoint: NATSEndpoint) -> None:
        self.client: Any = None
        self.error: Exception | None = None
        self.wakeup = asyncio.Event()
        self._endpoint, self._name = endpoint, endpoint.name
        self._nats = driver("nats", "nats")

    async def open(self) -> None:
        self.client = await self._endpoint.connect(TIMEOUT, self._on_failure)

    async def close(self) -> None:
        if self.client is not None:
            await disconnect(self.client)

    def failure(self, error: Exception) -> Broken | Unavailable:
        return self._endpoint.failure(self.error or error)

    async def ask(self, topic: str, question: object = None, *, absent: int = 0) -> dict[str, Any]:
        """Call JetStream's API. The answer is empty if it is the error `absent`."""
        data = b"" if question is None else json.dumps(question).encode()
        try:
            reply = await self.client.request(f"$JS.API.{topic}", data, TIMEOUT)
        except self._nats.errors.NoRespondersError:
            raise Unavailable(f"JetStream does not answer at {self._name}; is it enabled?") from None
        answer: dict[str, Any] = json.loads(reply.data)
        if (error := answer.get("error")) is None:
            return answer
        if error.get("err_code") == absent:
            return {}
        passing = error["code"] >= 500 and error.get("err_code") not in _NOT_ENABLED
        code = str(error.get("err_code", error["code"]))
        kind = Unavailable if passing else Broken
        raise kind(f"{self._name}: JetStream error {code}", code=code, detail=error["description"])

    async def join(self, subject: str, group: str, lease: float) -> Consumer:
        """Find the group's consumer, or make it."""
        stream, wanted = await self._find_stream(subject)
        name = stream["config"]["name"]
        if not (info := await self.consumer_info(name, group)):
            config = {
                "durable_name": group,
                "description": _CREATED_NOTE + stream["created"],
                "filter_subject": wanted,
                "ack_policy": "explicit",
                "ack_wait": int(lease * 1e9),
                "max_ack_pending": -1,  # each worker has its own bound, and the default would starve batches
            }
            question = {"stream_name": name, "config": config}
            info = await self.ask(f"CONSUMER.DURABLE.CREATE.{name}.{group}", question)
        config = info["config"]
        filters = config.get("filter_subjects") or [config.get("filter_subject", "")]
        faults = [fault for test, fault in _UNFIT if test(config)]
        reads_just_it = filters == [subject] or (
            filters == [""] and stream["config"].get("subjects") == [subject]
        )
        if subject != name and not reads_just_it:
            faults.append(f"reads {', '.join(filters) or 'the whole stream'}, not {subject}")
        if faults:
            raise Broken(f"the consumer {group} of the stream {name} {faults[0]}; choose another group")
        note = config.get("description", "")
        created = note.removeprefix(_CREATED_NOTE) if note.startswith(_CREATED_NOTE) else stream["created"]
        identity = stream_name("nats", name, created, group, sorted(filters))
        reads_all = filters in ([""], [">"]) or sorted(filters) == sorted(
            stream["config"].get("subjects", ())
        )
        skips = not reads_all or config.get("deliver_policy") == "last_per_subject"
        delivered = None if skips else (info["delivered"]["consumer_seq"], info["delivered"]["stream_seq"])
        return Consumer(name, info["created"], config, identity, delivered)

    async def consumer_info(self, stream: str, group: str) -> dict[str, Any]:
        return await self.ask(f"CONSUMER.INFO.{stream}.{group}", absent=_NO_CONSUMER)

    async def _find_stream(self, subject: str) -> tuple[dict[str, Any], str]:
        """The stream that takes `subject`, or else has that name, and the filter to read it with."""
        names = (await self.ask("STREAM.NAMES", {"subject": subject})).get("streams") or []
        if len(names) > 1:
            raise Broken(f"{self._name} spans the streams {', '.join(names)}; read each by itself")
        name = names[0] if names else subject
        if NAME.fullmatch(name) and (stream := await self.ask(f"STREAM.INFO.{name}", absent=_NO_STREAM)):
            return stream, subject if names else ""
        raise Broken(f"no JetStream stream takes {self._name} or has that name; add one")

    def _on_failure(self, error: Exception) -> None:
        self.error = self.error or error
        self.wakeup.set()
