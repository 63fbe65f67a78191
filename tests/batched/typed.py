"""What type checkers must infer. `make lint` checks it, and that each ignore comment is needed."""

# pyright: reportUnnecessaryTypeIgnoreComment=error

from collections.abc import Sequence
from typing import Any, assert_type

import numpy as np
from numpy.typing import NDArray

from forebay import AsyncBatched, Batch, Batched, Stats, batched


@batched(batch_size=32)
async def embed(texts: list[str]) -> Sequence[list[float]]:
    return [[0.0] for _ in texts]


@batched
def count(texts: Sequence[str]) -> list[int]:
    return [len(text) for text in texts]


@batched
async def find(ids: Batch[int]) -> list[str | Exception]:
    return [KeyError(each) for each in ids]


@batched(timeout=None)
def maybe(ids: list[int]) -> tuple[str | None, ...]:
    return tuple(None for _ in ids)


@batched
def rows(texts: list[str]) -> NDArray[np.float32]:
    return np.zeros((len(texts), 3), np.float32)


class Model:
    @batched(concurrency=2)
    async def score(self, texts: list[str]) -> list[float]:
        return [0.0 for _ in texts]

    @batched
    def label(self, images: list[bytes]) -> list[str]:
        return ["" for _ in images]


async def main(model: Model) -> None:
    assert_type(embed, AsyncBatched[str, list[float]])
    assert_type(await embed("a"), list[float])
    assert_type(count("a"), int)
    assert_type(await count.aio("a"), int)
    assert_type(await find(1), str)
    assert_type(maybe(1), str | None)
    assert_type(await model.score("a"), float)
    assert_type(model.label, Batched[bytes, str])
    assert_type(await model.label.aio(b""), str)
    assert_type(await embed.close(), Stats)
    assert_type(model.label.close(), Stats)
    assert_type(rows("a"), Any)  # NumPy does not say what iterating an array of unknown shape gives

    await embed(1)  # type: ignore[arg-type]
    count(["a"])  # type: ignore[arg-type]
    rows(1)  # type: ignore[arg-type]
    await model.score(b"")  # type: ignore[arg-type]
    model.label("a")  # type: ignore[arg-type]
    batched(overflow="spill")  # type: ignore[call-overload]
