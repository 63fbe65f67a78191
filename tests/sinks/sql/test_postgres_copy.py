"""A COPY that is sent in many pieces."""

import time
from contextlib import closing
from datetime import UTC, datetime

import pytest

from forebay import BadItem, Batcher, Unavailable

ROWS = 3_001
EITHER_FORMAT = pytest.mark.parametrize("amount", ["INT", "NUMERIC"], ids=["binary", "text"])


def rows():
    return [{"id": n, "note": None if n % 7 else f"\t{n}\\" * 40, "amount": n} for n in range(ROWS)]


@EITHER_FORMAT
def test_all_the_pieces_are_one_statement(postgres, amount):
    postgres.create(f"id INT, note TEXT, amount {amount}")
    postgres.sink()(rows())
    assert postgres.rows() == [tuple(row.values()) for row in rows()]
    assert postgres.sql("SELECT count(DISTINCT (xmin::text, cmin::text)) FROM events") == [(1,)]


@EITHER_FORMAT
def test_bad_rows_in_the_first_and_last_pieces_cost_only_themselves(postgres, amount):
    postgres.create(f"id INT, note TEXT NOT NULL, amount {amount} CHECK (amount >= 0)")
    given, letters = [row | {"note": "x" * 99} for row in rows()], []
    given[1]["note"], given[1500]["id"], given[-1]["amount"] = None, 2**40, -1
    with Batcher(postgres.sink(), dead_letters=letters.append) as batcher:
        batcher.put_many(given)
    assert [letter.item for letter in letters] == [given[1], given[1500], given[-1]]
    assert '"note"' in letters[0].error and '"id"' in letters[1].error
    assert postgres.ids() == [n for n in range(ROWS - 1) if n not in (1, 1500)]


@EITHER_FORMAT
def test_a_row_may_span_several_pieces(postgres, amount):
    postgres.create(f"id INT, note TEXT, amount {amount}")
    given = [{"id": n, "note": "é" * 700_001, "amount": n} for n in range(3)]
    postgres.sink()(given)
    assert postgres.rows() == [tuple(row.values()) for row in given]


def test_rows_go_as_text_if_psycopg_lacks_the_binary_encoder(postgres, monkeypatch):
    from forebay.sinks.sql.postgres import copy_data

    assert copy_data.format_row_binary is not None
    monkeypatch.setattr(copy_data, "format_row_binary", None)
    postgres.create("id INT, note TEXT, amount INT")
    postgres.sink()(rows())
    assert postgres.rows() == [tuple(row.values()) for row in rows()]


def test_a_late_value_that_needs_the_text_format_is_written_once(postgres):
    postgres.create("id INT, at TIMESTAMPTZ")
    given = [{"id": n, "at": datetime(2024, 5, 6, 7, tzinfo=UTC)} for n in range(ROWS)]
    given[-1]["at"] = datetime(2024, 5, 6, 8)  # only the server can place a naive time
    with Batcher(postgres.sink(), max_wait=60) as batcher:
        batcher.put_many(given)
    assert postgres.ids() == list(range(ROWS)) and batcher.stats().retries == 0
    assert postgres.sql(f"SELECT at = '2024-05-06 08:00' FROM events WHERE id = {ROWS - 1}") == [(True,)]


@EITHER_FORMAT
def test_only_the_first_late_bad_value_aborts_a_copy(postgres, amount):
    postgres.create(f"id INT, note TEXT, amount {amount}")
    sink, given = postgres.sink(), rows()
    given[-1]["id"] = 2**40
    sizes = []
    for _ in range(2):
        with pytest.raises(BadItem, match='column "id"'):
            sink(given)
        sizes += postgres.sql("SELECT pg_relation_size('events')")
    assert postgres.rows() == [] and sizes[0] == sizes[1]


@EITHER_FORMAT
def test_a_failure_after_the_server_has_rows_commits_none(postgres, amount, monkeypatch):
    from forebay.sinks.sql.postgres.copy_data import CopyEncoder

    def fails_after_a_piece(*args):
        def some_pieces():
            yield next(pieces)
            # Empty pieces let the sender see that the server is ready, and pass on the first piece.
            deadline = time.monotonic() + 20
            while not any(done for (done,) in watcher.execute(progress)):
                assert time.monotonic() < deadline, "the server never got the first piece"
                yield b""
            raise Unavailable("the encoder failed")

        data_format, pieces = encode(*args)
        return data_format, some_pieces()

    postgres.create(f"id INT, note TEXT, amount {amount}")
    sink, encode = postgres.sink(), CopyEncoder.encode
    progress = "SELECT bytes_processed FROM pg_stat_progress_copy"
    with closing(postgres.server.connect()) as watcher, monkeypatch.context() as patch:
        patch.setattr(CopyEncoder, "encode", fails_after_a_piece)
        with pytest.raises(Unavailable, match="encoder") as caught:
            sink(rows())
    assert not caught.value.maybe_written and postgres.rows() == []
    sink(rows())
    assert len(postgres.ids()) == ROWS
