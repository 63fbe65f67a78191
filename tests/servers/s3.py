"""moto's S3 server, on threads of the test's own process, behind a filter that can fail its uploads."""

import logging
import os
import threading

from tests import needs

SLOW_DOWN = "503 Slow Down", "SlowDown"


class S3Server:
    """A context manager. `fault(number)` may give the status and the error code for an object's PUT."""

    host = "127.0.0.1"

    def __init__(self):
        self._serving = needs.module("werkzeug.serving")
        self._moto = needs.module("moto.moto_server.werkzeug_app").create_backend_app("s3")
        self.port = needs.free_port()
        self.url = f"http://{self.host}:{self.port}"
        self.fault = lambda number: None
        self.puts = 0
        self.environment = {
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy-secret",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": self.url,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }
        """All that a client may know of AWS."""
        logging.getLogger("werkzeug").setLevel(logging.ERROR)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        self._server = self._serving.make_server(self.host, self.port, self._app, threaded=True)
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()

    def _app(self, request, respond):
        if request["REQUEST_METHOD"] == "PUT" and request["PATH_INFO"].count("/") > 1:
            self.puts += 1
            if fault := self.fault(self.puts):
                request["wsgi.input"].read(int(request["CONTENT_LENGTH"]))
                respond(fault[0], [("Content-Type", "application/xml")])
                return [f"<Error><Code>{fault[1]}</Code><Message>No.</Message></Error>".encode()]
        return self._moto(request, respond)
