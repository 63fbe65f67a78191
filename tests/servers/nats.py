"""NATS with JetStream, alone or as a cluster."""

import asyncio
from contextlib import ExitStack

from tests import needs
from tests.servers.process import Server, wait_until


class NATSServer(Server):
    """`options` go on the command line, and `config` in a file that is written anew at each start.

    `login` is the `user:password` that `url` carries, for a server that is told to ask for one.
    """

    def __init__(self, *options, config="", login=None):
        super().__init__()
        self.nats = needs.module("nats")
        self.options = options
        self.config = config
        self.options_for_client = {}
        self.url = f"nats://{login + '@' if login else ''}{self.host}:{self.port}"

    def command(self):
        (self.folder / "nats.conf").write_text(self.config)
        place = ["-a", self.host, "-p", self.port, "-sd", self.folder]
        return [needs.program("nats-server"), "-c", "nats.conf", "-js", *place, *self.options]

    def jetstream(self, work, timeout=10):
        """The result of `await work(js)`, on a new connection."""

        async def quietly(error):
            pass

        async def run():
            client = await self.nats.connect(
                self.url, allow_reconnect=False, error_cb=quietly, **self.options_for_client
            )
            try:
                return await work(client.jetstream(timeout=timeout))
            finally:
                await client.close()

        return asyncio.run(run())

    def add_stream(self, name, *subjects, **settings):
        """A stream that takes `subjects`, or else the subject of its own name."""
        self.jetstream(lambda js: js.add_stream(name=name, subjects=list(subjects or [name]), **settings))

    def messages(self, stream):
        """Every message of a stream, each with `data` and `headers`."""

        async def read(js):
            count = (await js.stream_info(stream)).state.messages
            subscription = await js.subscribe(">", stream=stream, ordered_consumer=True)
            return [await subscription.next_msg(10) for _ in range(count)]

        return self.jetstream(read)


class NATSCluster:
    """A context manager. `nodes` are `NATSServer`s; give a stream `num_replicas=3` to outlast one of them."""

    def __init__(self, size=3):
        addresses = [f"nats://{Server.host}:{needs.free_port()}" for _ in range(size)]
        shared = ["--cluster_name", "test", "--routes", ",".join(addresses)]
        self.nodes = [
            NATSServer("--name", f"node{number}", "--cluster", address, *shared)
            for number, address in enumerate(addresses)
        ]
        self.url = "nats://" + ",".join(f"{node.host}:{node.port}" for node in self.nodes)

    def __enter__(self):
        with ExitStack() as stack:
            for node in self.nodes:
                stack.enter_context(node)
            wait_until(self._ready, "the cluster to place a stream on every node")
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _ready(self):
        async def probe(js):
            await js.add_stream(name="probe", subjects=["probe"], num_replicas=len(self.nodes))
            return await js.delete_stream("probe")

        try:
            return self.nodes[0].jetstream(probe, timeout=1)
        except (self.nodes[0].nats.errors.Error, TimeoutError):
            return False
