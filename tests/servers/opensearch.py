"""OpenSearch, from the repository's .tools/opensearch, where `make .tools/opensearch` installs it."""

import json
import shutil
from contextlib import suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from tests import needs
from tests.servers.process import Server

INSTALLED = Path(__file__).parents[2] / ".tools/opensearch/libexec/opensearch"

_LOGGING = """
appender.console.type = Console
appender.console.name = console
rootLogger.level = warn
rootLogger.appenderRef.console.ref = console
"""


class OpenSearchServer(Server):
    """One node with a home of its own, which has no plugin and no module but the HTTP transport."""

    user = "nobody"

    def __init__(self):
        super().__init__()
        if not INSTALLED.is_dir():
            needs.missing("OpenSearch")
        self.java = needs.program("java")
        self.url = f"http://{self.host}:{self.port}"

    def prepare(self):
        # Copied, because the server's user may have no way into the repository.
        for part in "lib", "modules/transport-netty4":
            shutil.copytree(INSTALLED / part, self.folder / part)
        self.run("mkdir", "config", "plugins", "tmp")
        settings = {
            "discovery.type": "single-node",
            "network.host": self.host,
            "http.port": self.port,
            "transport.port": needs.free_port(),
            "cluster.routing.allocation.disk.threshold_enabled": False,
        }
        (self.folder / "config/opensearch.yml").write_text(json.dumps(settings))
        (self.folder / "config/log4j2.properties").write_text(_LOGGING)

    def command(self):
        return [
            self.java,
            *("-Xmx384m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-XX:-UsePerfData"),
            *("-Dlog4j2.disable.jmx=true", "-Djava.security.manager=allow"),
            f"-Djava.io.tmpdir={self.folder}/tmp",
            f"-Dopensearch.path.home={self.folder}",
            f"-Dopensearch.path.conf={self.folder}/config",
            "-Dopensearch.distribution.type=tar",
            *("-cp", f"{self.folder}/lib/*", "org.opensearch.bootstrap.OpenSearch"),
        ]

    def ready(self):
        with suppress(OSError, HTTPException, AssertionError):
            return self.ask("GET", "/_cluster/health?wait_for_status=yellow&timeout=1s")
        return False

    def ask(self, method, path, body=None):
        connection = HTTPConnection(self.host, self.port, timeout=60)
        try:
            connection.request(method, path, body and json.dumps(body), {"Content-Type": "application/json"})
            response = connection.getresponse()
            answer = json.load(response)
        finally:
            connection.close()
        assert response.status < 300, answer
        return answer

    def create(self, index, **types):
        mappings = {"properties": {field: {"type": kind} for field, kind in types.items()}}
        self.ask("PUT", f"/{index}", {"settings": {"max_result_window": 50_000}, "mappings": mappings})

    def documents(self, index):
        """Every document's source, by its `_id`."""
        count = self.ask("POST", f"/{index}/_refresh") and self.ask("GET", f"/{index}/_count")["count"]
        hits = self.ask("GET", f"/{index}/_search?size={count}")["hits"]["hits"]
        return {hit["_id"]: hit["_source"] for hit in hits}
