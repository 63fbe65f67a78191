"""Built-in errors, wrappers and groups, and errors that resist being read."""

import errno
import os
from unittest.mock import Mock

import pytest

from forebay.errors import BadItem, Broken, Closed, PutTimeout, Refusal, ServerError, Unavailable
from forebay.recognition import recognize
from tests.recognition.support import MAYBE_SENT, NOT_SENT, kind_of


def named(name, *bases, **attributes):
    """An error from a library that forebay has never heard of."""
    return type(name, bases or (Exception,), attributes)()


def http(status, **headers):
    return named("ApiError", status_code=status, headers=headers)


def system(number):
    return OSError(number, os.strerror(number))


def chained(error, **links):
    for name, value in links.items():
        setattr(error, {"cause": "__cause__", "context": "__context__"}.get(name, name), value)
    return error


@pytest.mark.parametrize(
    ("kind", "errors"),
    [
        (NOT_SENT, [system(number) for number in (errno.ECONNREFUSED, errno.ENOSPC, errno.EMFILE)]),
        (NOT_SENT, [ConnectionRefusedError(), PutTimeout(), Closed(), named("PoolTimeout")]),
        (MAYBE_SENT, [TimeoutError(), BrokenPipeError(), ConnectionResetError(), system(errno.EIO)]),
        (MAYBE_SENT, [named(name) for name in ("OperationalError", "InterfaceError", "ConnectionLost")]),
        (Refusal, [named("IntegrityError"), named("DataError", type(named("InterfaceError")))]),
        (None, [ValueError("connection failed"), KeyError(), OSError("down"), named("ProgrammingError")]),
        (None, [system(number) for number in (errno.ENOENT, errno.EACCES, errno.EINVAL)]),
        (None, [named("ExitError", code=404), http(200), named("TimeoutStateError"), named("NetworkXError")]),
    ],
)
def test_an_error_goes_by_its_errno_or_the_names_of_its_classes(kind, errors):
    assert [kind_of(error) for error in errors] == [kind] * len(errors)


def test_a_code_outranks_the_class_even_when_it_says_nothing():
    assert kind_of(named("OperationalError", sqlstate="23505")) == BadItem
    assert kind_of(named("OperationalError", pgcode="ZZ999")) is None
    assert kind_of(chained(named("OperationalError"), orig=named("Error", sqlstate="ZZ999"))) is None


@pytest.mark.parametrize("link", ["cause", "orig", "reason", "args"])
def test_a_wrapper_means_what_it_wraps(link):
    for inner, kind in [(ConnectionRefusedError(), NOT_SENT), (http(400), Refusal), (KeyError(), None)]:
        wrapper = chained(ValueError(), **{link: ("failed", inner) if link == "args" else inner})
        assert kind_of(chained(RuntimeError(), cause=wrapper)) == kind


def test_the_error_being_handled_can_show_an_outage_but_blames_no_item():
    assert kind_of(chained(named("UploadFailed"), context=TimeoutError())) == MAYBE_SENT
    assert kind_of(chained(named("UploadFailed"), context=http(400))) is None
    assert kind_of(chained(KeyError(), context=TimeoutError())) is None
    assert kind_of(chained(RuntimeError(), context=TimeoutError(), cause=None)) is None
    assert kind_of(chained(TimeoutError(), context=ConnectionRefusedError())) == MAYBE_SENT
    assert kind_of(chained(ConnectionError(), cause=http(400))) == MAYBE_SENT


@pytest.mark.parametrize(
    ("members", "kind"),
    [
        ([http(400)] * 3, Refusal),
        ([http(500), http(500)], (ServerError, True)),
        ([http(400), KeyError()], None),
        ([http(400), KeyError(), http(401)], Broken),
        ([BadItem(), ExceptionGroup("", [http(401), ConnectionRefusedError()])], NOT_SENT),
        ([BadItem()], BadItem),
    ],
)
def test_a_group_blames_items_only_if_every_member_does(members, kind):
    assert kind_of(ExceptionGroup("", members)) == kind


def test_a_group_keeps_the_longest_wait_and_any_doubt():
    members = [http(429, **{"Retry-After": "2"}), TimeoutError(), Unavailable(retry_after=7)]
    meaning = recognize(ExceptionGroup("", members))
    assert (meaning.retry_after, meaning.maybe_written) == (7, True)


def test_an_odd_error_neither_raises_nor_hangs():
    def fail(*arguments):
        raise RuntimeError

    class Endless(Exception):
        orig = reason = property(lambda self: Endless())

    cycle, deep = RuntimeError(), TimeoutError()
    cycle.__cause__ = chained(RuntimeError(cycle), cause=cycle)
    for _ in range(5000):
        deep = chained(RuntimeError(), cause=deep)
    odd = [
        cycle,
        deep,
        Endless(),
        named("Odd", __getattr__=fail, __str__=fail),
        named("Odd", response=Mock()),
    ]
    odd += [named("Odd", args=None, status="503", sqlstate=5), named("RpcError", code=fail)]
    assert [recognize(error) for error in odd] == [None] * len(odd)
    assert kind_of(named("ReadTimeout", __getattr__=fail, __str__=fail, __bool__=fail)) == MAYBE_SENT
    assert kind_of(named("ApiError", status=429, headers=7)) == NOT_SENT
