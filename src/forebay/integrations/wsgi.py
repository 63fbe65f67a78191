"""A middleware for WSGI applications, such as those of Flask."""

from __future__ import annotations

import sys
from collections.abc import Generator, Iterable, Iterator
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from forebay.errors import Closed, Full
from forebay.integrations.backpressure import answer_to, check_retry_after

__all__ = ["Backpressure"]


class Backpressure:
    """Answers 429 to a request that raises `Full` and 503 to one that raises `Closed`, with `Retry-After`.

    The body is JSON. Its `accepted` says how many items of a `put_many` got in, and must not be sent again.
    With Flask, write `app.wsgi_app = Backpressure(app.wsgi_app)` before adding other WSGI middleware.

    Args:
        retry_after: The seconds that clients are asked to wait.
    """

    def __init__(self, app: WSGIApplication, *, retry_after: float = 1) -> None:
        self.app = app
        self._retry_after = check_retry_after(retry_after)
        # Flask lets no exception out: it answers 500 to one that has no handler.
        if register := getattr(getattr(app, "__self__", app), "register_error_handler", None):
            register(Full, self._flask_response)
            register(Closed, self._flask_response)

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        try:
            body = self.app(environ, start_response)
        except Exception as error:
            return self._refuse(error, start_response)
        # A generator has not run yet. Any other body is left as it is, so that a file is still sent as one.
        return self._stream(body, start_response) if isinstance(body, Generator) else body

    def _stream(self, body: Iterable[bytes], start_response: StartResponse) -> Iterator[bytes]:
        try:
            yield from body
        except Exception as error:
            yield from self._refuse(error, start_response)

    def _refuse(self, error: Exception, start_response: StartResponse) -> list[bytes]:
        if (answer := answer_to(error, self._retry_after)) is None:
            raise error
        status = f"{answer.status.value} {answer.status.phrase}"
        # Given the exception, the server replaces a response that has not left, and otherwise raises it.
        start_response(status, list(answer.headers.items()), sys.exc_info())
        return [answer.body]

    def _flask_response(self, error: Exception) -> tuple[bytes, int, dict[str, str]]:
        if (answer := answer_to(error, self._retry_after)) is None:
            raise error
        return answer.body, answer.status, answer.headers
