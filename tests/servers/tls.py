"""TLS in front of a test's server that has none of its own."""

from contextlib import suppress

from tests.servers.relay import Relay


class TLSRelay(Relay):
    """Ends TLS with `context`, and forwards what is inside."""

    def __init__(self, server_port, context):
        super().__init__(server_port)
        self.context = context

    def _forward(self, client):
        client.settimeout(10)
        with suppress(OSError):
            secure = self.context.wrap_socket(client, server_side=True)
            super()._forward(secure)
