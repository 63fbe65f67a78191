"""What the errors of librdkafka mean."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from forebay.errors import Broken, Refusal, SinkError, TooLarge, Unavailable
from forebay.model.url import secrets_in
from forebay.sinks.kafka.settings import as_url

KINDS: dict[str, type[SinkError]] = {
    **dict.fromkeys(["MSG_SIZE_TOO_LARGE", "RECORD_LIST_TOO_LARGE"], TooLarge),
    **dict.fromkeys(["INVALID_RECORD", "INVALID_TIMESTAMP"], Refusal),
    **dict.fromkeys(["_INVALID_DIFFERENT_RECORD", "NOT_ENOUGH_REPLICAS"], Unavailable),
    **dict.fromkeys(["_UNKNOWN_TOPIC", "UNKNOWN_TOPIC_OR_PART", "TOPIC_EXCEPTION", "_INVALID_ARG"], Broken),
    **dict.fromkeys(["TOPIC_AUTHORIZATION_FAILED", "CLUSTER_AUTHORIZATION_FAILED"], Broken),
    **dict.fromkeys(["_AUTHENTICATION", "SASL_AUTHENTICATION_FAILED", "_SSL", "POLICY_VIOLATION"], Broken),
    **dict.fromkeys(
        ["UNSUPPORTED_VERSION", "UNSUPPORTED_FOR_MESSAGE_FORMAT", "_UNSUPPORTED_FEATURE"], Broken
    ),
}

_REMEDIES = {
    **dict.fromkeys(["_AUTHENTICATION", "SASL_AUTHENTICATION_FAILED"], "; check the SASL login"),
    **dict.fromkeys(["_UNKNOWN_TOPIC", "UNKNOWN_TOPIC_OR_PART"], "; create the topic"),
    "_SSL": "; check that the broker offers TLS, and that its certificate is trusted and for this host",
}


class ErrorReader:
    """Says what librdkafka's errors mean. Their text can quote a setting, so it is only the detail."""

    def __init__(self, name: str, servers: str | Sequence[str], settings: Mapping[str, Any]) -> None:
        self.name, self._url, self._names = name, as_url(servers), list(settings)
        self._secrets = list(secrets_in(settings))

    def failure(self, error: Any, kind: type[SinkError]) -> SinkError:
        code, detail = error.name(), self._url.scrub(error.str(), self._secrets)
        remedy = _REMEDIES.get(code, "")
        if code == "_INVALID_ARG":
            named = [name for name in self._names if name in detail]
            remedy = f"; correct the setting {max(named, key=len)}" if named else "; correct the config"
        return kind(f"{self.name}: {code}{remedy}", code=code, detail=detail)
