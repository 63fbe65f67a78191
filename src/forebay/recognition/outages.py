"""Recognises a failure of the network, a connection pool or the disk, and whether the request was sent."""

from __future__ import annotations

import errno
import re

from forebay.errors import Broken, Closed, Full, SinkError, StillPending, Unavailable
from forebay.recognition.attributes import attribute, class_names, message

_NO_CONNECTION = {errno.ECONNREFUSED, errno.EADDRNOTAVAIL}
_NO_RESOURCES = {errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EMFILE, errno.ENFILE, errno.ENOBUFS}
_NETWORK_OR_DISK = {
    *(errno.EHOSTUNREACH, errno.EHOSTDOWN, errno.ENETUNREACH, errno.ENETDOWN, errno.ENETRESET),
    *(errno.ENOTCONN, errno.EIO, errno.ESTALE),
}

# These match the end of a class's name, less any "Error" or "Exception".
_CONNECTING = re.compile(
    "(Connect|Connect(ion)?Timeout|ConnectionRefused|(New|Endpoint|Proxy)Connection|ClientConnector|^Proxy"
    "|^gaierror|^herror|DNS|NameResolution|CertVerification|NoServers|NoBrokersAvailable|ServerSelectionTimeout)$"
)
_EMPTY_POOL = re.compile("(PoolTimeout|EmptyPool|PoolExhausted|MaxConnections)$")
_TIMEOUT = re.compile("Time[dD]?[oO]ut(Expired)?$")
_IN_TRANSIT = re.compile(
    "(Connection(Closed|Lost|Reset|Failed|Failure)?|Disconnect(ed|ion)?|Reconnect|Network|SSL|TLS|Unavailable"
    "|Time[dD]?[oO]ut(Expired)?|RemoteProtocol|IncompleteRead|BadStatusLine|HttpProcessing|ChunkedEncoding"
    "|ClientPayload|^Operational|^Interface)$"
)
# Redis answers these while it is full, failing over or resharding.
_SERVER_BUSY = {"BusyLoadingError", "OutOfMemoryError", "ReadOnlyError", "TryAgainError", "ClusterDownError"}

# libpq and SQLAlchemy's pool use one class before and after sending, so only their messages tell.
_NOT_SENT_MESSAGE = re.compile(
    "connection failed|connection to server (at|on)|connection is bad|could not (connect|translate host)"
    "|failed to resolve host|QueuePool limit|connection pool exhausted"
)
_LOGIN_REFUSED_MESSAGE = re.compile('authentication failed|no password supplied|" does not exist|pg_hba')


def before_sending(error: BaseException) -> SinkError | None:
    """The meaning of an error that shows that nothing was written."""
    names = class_names(error)
    if isinstance(error, Full | Closed):
        return Unavailable("another batcher or channel is full or closed")
    if "AuthenticationError" in names:
        return Broken("the login was refused")
    if "RedisError" in names and not _SERVER_BUSY.isdisjoint(names):
        return Unavailable("the server is busy")
    if _errno(error) in _NO_RESOURCES:
        return Unavailable("the disk is full or read-only, or the process is out of descriptors")
    if _has_name(error, _EMPTY_POOL):
        return Unavailable("the connection pool has run out")
    if _errno(error) in _NO_CONNECTION or _has_name(error, _CONNECTING):
        return Unavailable("cannot connect")
    may_say_so = _has_name(error, _IN_TRANSIT) or "PoolError" in names
    if may_say_so and _NOT_SENT_MESSAGE.match(text := message(error)):
        if _LOGIN_REFUSED_MESSAGE.search(text):
            return Broken("the login was refused; check the user, password and database")
        return Unavailable("cannot connect")
    return None


def at_any_time(error: BaseException) -> Unavailable | None:
    """The meaning of an error that can come after the request was sent. One that it wraps may say more."""
    if isinstance(error, StillPending) or _errno(error) in _NETWORK_OR_DISK or _has_name(error, _IN_TRANSIT):
        failure = Unavailable("the connection or the disk failed, or timed out", maybe_written=True)
        failure.timed_out = _has_name(error, _TIMEOUT)
        return failure
    return None


def _errno(error: BaseException) -> int | None:
    # An SSLError is an OSError whose number is OpenSSL's own.
    number = attribute(error, "errno") if isinstance(error, OSError) else None
    return number if isinstance(number, int) and "SSLError" not in class_names(error) else None


def _has_name(error: BaseException, pattern: re.Pattern[str]) -> bool:
    names = class_names(error)
    return any(pattern.search(name.removesuffix("Error").removesuffix("Exception")) for name in names)
