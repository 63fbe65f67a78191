"""Redis."""

from tests import needs
from tests.servers.process import Server


class RedisServer(Server):
    """Keeps an append-only file, so that its data outlasts a restart. `options` go on the command line."""

    def __init__(self, *options):
        super().__init__()
        self.redis = needs.module("redis")
        self.options = options
        self.url = f"redis://{self.host}:{self.port}/0"

    def command(self):
        place = ["--bind", self.host, "--port", self.port, "--dir", self.folder]
        return [needs.program("redis-server"), *place, "--save", "", "--appendonly", "yes", *self.options]

    def ready(self):
        try:
            with self.connect() as client:
                return client.ping()
        except self.redis.AuthenticationError:
            return True
        except self.redis.ConnectionError:
            return False

    def connect(self, **options):
        return self.redis.Redis.from_url(self.url, **options)
