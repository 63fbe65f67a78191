import io
import json
from wsgiref.handlers import SimpleHandler
from wsgiref.util import setup_testing_defaults
from wsgiref.validate import validator

import pytest

from forebay import Closed, Full, PutTimeout
from forebay.integrations.wsgi import Backpressure
from tests import needs


def serve(app):
    """The head and the body that a strict server sends."""
    environ, sent = {"QUERY_STRING": ""}, io.BytesIO()
    setup_testing_defaults(environ)
    SimpleHandler(io.BytesIO(), sent, io.StringIO(), environ).run(validator(app))
    return sent.getvalue().decode().split("\r\n\r\n")


def plain(error):
    def app(environ, start_response):
        raise error

    return Backpressure(app, retry_after=2.5)


def generator(error):
    def app(environ, start_response):
        start_response("200 OK", [("Content-Type", "text/plain")])
        raise error
        yield

    return Backpressure(app, retry_after=2.5)


def flask(error):
    app = needs.module("flask").Flask(__name__)

    @app.get("/")
    def view():
        raise error

    app.wsgi_app = Backpressure(app.wsgi_app, retry_after=2.5)
    return app


@pytest.mark.parametrize("make", [plain, generator, flask])
@pytest.mark.parametrize(
    ("error", "status"),
    [(Full("secret"), 429), (PutTimeout("secret"), 429), (Closed("secret"), 503), (KeyError(), 500)],
)
def test_only_refusals_become_429_or_503(make, error, status):
    error.accepted = 2
    head, body = serve(make(error))
    assert int(head.split()[1]) == status
    assert ("Retry-After: 3" in head) == (status != 500)
    assert "secret" not in body
    assert status == 500 or json.loads(body)["accepted"] == 2


def test_a_response_that_has_begun_is_not_replaced():
    def app(environ, start_response):
        start_response("200 OK", [("Content-Type", "text/plain")])
        yield b"begun"
        raise Full

    head, body = serve(Backpressure(app))
    assert (head.split()[1], body) == ("200", "begun")


def test_a_file_is_left_for_the_server_to_send():
    file = io.BytesIO()
    assert Backpressure(lambda environ, start_response: file)({}, None) is file
