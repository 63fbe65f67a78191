"""Backpressure for Django."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from django.core.signals import got_request_exception
from django.http import HttpRequest, HttpResponse
from django.utils.deprecation import MiddlewareMixin

from forebay.integrations.backpressure import answer_to, check_retry_after


class Backpressure(MiddlewareMixin):  # type: ignore[misc]
    """Answers 429 to a request that raises `Full` and 503 to one that raises `Closed`, with `Retry-After`.

    Add `"forebay.integrations.django.Backpressure"` to `MIDDLEWARE`, above any middleware that puts. The body
    is JSON. Its `accepted` says how many items of a `put_many` got in, and must not be sent again.

    Attributes:
        retry_after: The seconds that clients are asked to wait. Set it in a subclass.
    """

    retry_after: float = 1

    def __init__(self, get_response: Callable[[HttpRequest], Any]) -> None:
        super().__init__(get_response)
        self._retry_after = check_retry_after(self.retry_after)
        got_request_exception.connect(self._note_exception)

    def process_exception(self, request: HttpRequest, error: BaseException) -> HttpResponse | None:
        if (answer := answer_to(error, self._retry_after)) is None:
            return None
        return HttpResponse(answer.body, status=answer.status, headers=answer.headers)

    def process_response(self, request: HttpRequest, response: HttpResponse) -> HttpResponse:
        return vars(request).pop("_forebay_response", None) or response

    def _note_exception(self, request: HttpRequest | None, **_: object) -> None:
        """Only a view's exceptions reach `process_exception`. Django turns a middleware's into a 500."""
        if request is not None and (error := sys.exception()) is not None:
            request._forebay_response = self.process_exception(request, error)
