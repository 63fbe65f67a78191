"""Items as bytes, and back. A codec of None means pickle."""

from __future__ import annotations

import pickle
import pkgutil
from types import ModuleType
from typing import Any, cast

from forebay.errors import StorageError
from forebay.model.options import Codec

PICKLE_PROTOCOL = 5  # fixed, so that every supported Python reads what any other wrote


class Encoded(bytes):
    """An item as the spool holds it. If it cannot be decoded now, its dead letter can be once that is mended.

    Only these are ever decoded from a letter's bytes: unreadable input must never be unpickled.
    """

    codec: str

    @classmethod
    def by(cls, codec: str, data: bytes) -> Encoded:
        encoded = cls(data)
        encoded.codec = codec
        return encoded

    def __reduce__(self) -> tuple[type[bytes], tuple[bytes]]:
        return bytes, (bytes(self),)  # no file may come to depend on forebay's own classes


def encode(codec: Codec | None, item: Any) -> bytes:
    if codec is None:
        return pickle.dumps(item, PICKLE_PROTOCOL)
    data = codec.dumps(item)
    return data.encode() if isinstance(data, str) else bytes(memoryview(data))


def decode(codec: Codec | None, data: bytes) -> Any:
    return pickle.loads(data) if codec is None else codec.loads(bytes(data))


def codec_name(codec: Codec | None) -> str:
    """What is stored to say how items were encoded. An instance, which no name can import, ends in `()`."""
    if codec is None:
        return "pickle"
    if isinstance(codec, ModuleType):
        return codec.__name__
    if isinstance(codec, type):
        return f"{codec.__module__}:{codec.__qualname__}"
    return f"{type(codec).__module__}:{type(codec).__qualname__}()"


def find_codec(name: str) -> Codec | None:
    """Import the codec called `name`. That runs code, so a stored name must come from a private file."""
    if name == "pickle":
        return None
    try:
        found = pkgutil.resolve_name(name)
        found.dumps, found.loads  # noqa: B018 - raises if it is no codec
    except (ImportError, AttributeError, ValueError) as error:
        raise StorageError(
            f"the codec {name} cannot be imported by that name; "
            "pass it as codec=, or as --codec module:name on the command line"
        ) from error
    return cast(Codec, found)
