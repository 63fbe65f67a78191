"""The DDL that a dry run shows is what would make the table hold the rows."""

from contextlib import closing

BATCHES = [[{"id": 1, "n": 1, "late": None}], [{"id": 2, "n": 1.5, "late": True, "note": "x"}]]


def rehearse(sink, batches):
    with closing(sink):
        add = sink.start_dry_run()
        return [add(rows, list(rows[0])) for rows in batches][-1]


def test_the_statements_leave_nothing_for_a_real_run_to_change(db):
    def sink():
        return db.sink("events", create=True, key="id", on_conflict="update")

    for batches in BATCHES, [[{"id": 3, "n": "many", "more": 1}]]:
        statements = rehearse(sink(), batches)
        assert statements
        assert rehearse(sink(), batches) == statements  # so the first rehearsal ran none of them
        for statement in statements:
            db.sql(statement)
        assert rehearse(sink(), batches) == []
        with closing(sink()) as real:
            for rows in batches:
                real(rows)
    assert db.sql("SELECT count(*) FROM events")[0][0] == 3
