import time
from email.utils import formatdate

import pytest

from forebay.errors import Broken, Refusal, ServerError, TooLarge, Unavailable
from forebay.recognition.http_status import failure_for

KINDS = {
    Refusal: [400, 422],
    TooLarge: [413],
    Unavailable: [408, 425, 429],
    ServerError: [409, 500, 502, 503, 504, 507, 524],
    Broken: [301, 303, 307, 401, 402, 403, 404, 405, 407, 410, 411, 414, 415, 418, 431, 501, 505],
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_status_has_its_kind(kind):
    assert {type(failure_for(status)) for status in KINDS[kind]} == {kind}


def test_only_a_request_that_may_have_been_handled_is_maybe_written():
    unknown = [
        status for status in KINDS[Unavailable] + KINDS[ServerError] if failure_for(status).maybe_written
    ]
    assert unknown == [409, 500, 502, 504, 507, 524]


@pytest.mark.parametrize("status", [statuses[0] for statuses in KINDS.values()])
def test_the_status_is_the_code_and_the_detail_stays_out_of_the_message(status):
    failure = failure_for(status, detail="row 7 is odd")
    assert (failure.code, failure.detail, str(failure)) == (str(status), "row 7 is odd", f"HTTP {status}")


def test_the_message_defaults_to_the_status():
    assert str(failure_for(404)) == "HTTP 404"
    assert str(failure_for(404, message="no such index")) == "no such index"


@pytest.mark.parametrize(
    ("header", "seconds"),
    [
        ("2", 2),
        (" 1.5 ", 1.5),
        ("9" * 400, 3600),
        ("Fri, 31 Dec 9999 23:59:59 GMT", 3600),
        ("Sun, 06 Nov 1994 08:49:37 GMT", 0),
        *[(junk, None) for junk in [None, "", "soon", "-5", "nan", "inf", "Sun, 99 Nov 1994 08:49:37 GMT"]],
    ],
)
def test_retry_after_is_clamped_and_junk_is_ignored(header, seconds):
    assert failure_for(429, header).retry_after == seconds


def test_retry_after_reads_all_three_date_forms_in_any_local_zone(monkeypatch):
    later = time.time() + 600
    forms = [
        formatdate(later, usegmt=True),
        time.strftime("%A, %d-%b-%y %H:%M:%S GMT", time.gmtime(later)),
        time.asctime(time.gmtime(later)),
    ]
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "JST-9")
        time.tzset()
        waits = [failure_for(503, form).retry_after for form in forms]
    time.tzset()
    assert waits == pytest.approx([600] * 3, abs=60)
