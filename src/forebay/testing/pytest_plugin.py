"""The fixture `forebay_inline`. pytest finds this module through an entry point."""

from __future__ import annotations

from collections.abc import Iterator

import pytest

from forebay.testing.batchers import InlineBatchers


@pytest.fixture
def forebay_inline() -> Iterator[InlineBatchers]:
    """Batchers write each item as it is put, in the test's transaction. A dead letter fails the test."""
    with InlineBatchers() as batchers:
        yield batchers


@pytest.hookimpl(trylast=True)
def pytest_runtest_call(item: pytest.Item) -> None:
    """Check as part of the test, since pytest reports a fixture's failure as an error after a pass."""
    __tracebackhide__ = True
    if (batchers := getattr(item, "funcargs", {}).get("forebay_inline")) is not None:
        batchers.check()
