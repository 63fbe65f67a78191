"""What only SQLAlchemy has: its kinds of engine, table and column."""

import asyncio
import enum
import logging
from datetime import datetime

import pytest

from forebay import AsyncBatcher, BadItem, Batcher, Broken, Unavailable
from forebay.sinks import SQLAlchemy
from forebay.testing import InlineBatchers
from tests import needs
from tests.orm.support import numbered, on

sa = needs.module("sqlalchemy")
orm_api = needs.module("sqlalchemy.orm")
sqlite = on("sync-sqlite")


@on("sync-sqlite", "sync-postgres", "async-postgres")
def test_an_engine_in_autocommit_still_writes_whole_batches(orm):
    orm.configure(isolation_level="AUTOCOMMIT")
    sink = orm.sink()
    with pytest.raises(BadItem):
        orm.write(sink, numbered([{"n": 1}, {"slug": "a"}, {"slug": "a"}]))
    orm.write(sink, numbered([{"n": 2}]))
    assert orm.column("n") == [2]


@on("sync-postgres")
def test_the_ledger_follows_a_translated_schema(orm):
    orm.db.sql("DROP SCHEMA IF EXISTS acme CASCADE; CREATE SCHEMA acme")
    engine = orm.engine.execution_options(schema_translate_map={None: "acme"})
    orm.Owner.metadata.create_all(engine)
    for each in (engine, orm.engine):
        SQLAlchemy(each, orm.Event)(numbered([{"n": 1}]))
    assert orm.db.rows("n", "acme.events") == orm.db.rows("n") == [(1,)]


class Colour(enum.Enum):
    RED = "r"


@sqlite
def test_a_table_with_enums_computed_columns_and_defaults_that_need_the_row(orm):
    orm.Paint = sa.Table(
        "paint",
        sa.MetaData(),
        sa.Column("n", sa.Integer),
        sa.Column("colour", sa.Enum(Colour)),
        sa.Column("finish", sa.Enum("matt", "gloss")),
        sa.Column("at", sa.DateTime),
        sa.Column("twice", sa.Integer, sa.Computed("n * 2")),
        sa.Column("next", sa.Integer, default=lambda context: context.get_current_parameters()["n"] + 1),
    )
    orm.Paint.create(orm.engine)
    good = [
        {"n": 1, "colour": Colour.RED},
        {"n": 2, "colour": "RED"},
        {"n": 3, "colour": "r", "finish": "matt"},
    ]
    good[0]["at"] = "2026-01-01T05:30:00+05:30"
    bad = [{"n": 4, "colour": "blue"}, {"n": 5, "finish": "satin"}, {"n": 6, "twice": 1}]
    assert [letter.item for letter in orm.send(good + bad, "Paint")] == bad
    with orm.engine.connect() as connection:
        assert connection.execute(orm.Paint.select()).all() == [
            (1, Colour.RED, None, datetime(2026, 1, 1), 2, 2),
            (2, Colour.RED, None, None, 4, 3),
            (3, Colour.RED, "matt", None, 6, 4),
        ]


def table_with(orm, kind, **options):
    orm.One = sa.Table(
        "one", sa.MetaData(), sa.Column("id", sa.Integer, primary_key=True), sa.Column("v", kind, **options)
    )
    orm.One.drop(orm.reader, checkfirst=True)
    orm.One.create(orm.reader)


@on("sync-mariadb")
def test_a_mysql_timestamp_gets_the_instant_whatever_the_sessions_zone(orm):
    table_with(orm, sa.TIMESTAMP, nullable=False)
    instants = {
        "2026-11-01T05:30:00Z": "2026-11-01T05:30:00Z",
        "2026-11-01T06:30:00Z": "2026-11-01T06:30:00Z",  # the same hour again in New York
        "2026-07-01T12:20:00": "2026-07-01T16:20:00Z",
        "2026-01-01T12:20:00": "2026-01-01T17:20:00Z",
    }
    [letter] = orm.send([{"v": given} for given in (*instants, None)], "One")
    assert 'column "v" cannot hold NULL' in letter.error
    stored = [seconds for (seconds,) in orm.db.rows("UNIX_TIMESTAMP(v)", "one", order="id")]
    assert stored == [datetime.fromisoformat(each).timestamp() for each in instants.values()]


@on("sync-postgres")
def test_the_elements_of_an_array_are_checked_too(orm):
    table_with(orm, sa.ARRAY(sa.Integer))
    letters = orm.send([{"v": v} for v in ([1.6], "12", (1, "2", None), [[1], [2.0]])], "One")
    assert [letter.item["v"] for letter in letters] == [[1.6], "12"]
    assert orm.db.rows("v", "one", order="id") == [([1, 2, None],), ([[1], [2]],)]


@on("sync-postgres", "async-postgres")
def test_a_value_of_the_wrong_type_for_a_special_column_costs_only_its_row(orm):
    from sqlalchemy.dialects import postgresql

    for kind, good, stored, bad in [
        (postgresql.INT4RANGE, postgresql.Range(1, 5), "[1,5)", (1, 5)),
        (postgresql.MONEY, "1.5", "$1.50", 1.5),
        (sa.Text, "a", "a", sa.func.now()),
    ]:
        table_with(orm, kind)
        assert [letter.cause for letter in orm.send([{"v": bad}, {"v": good}], "One")] == ["bad_item"]
        assert orm.db.rows("v::text", "one") == [(stored,)]


@on("sync-postgres", "sync-mariadb")
def test_an_integer_that_single_precision_would_round_is_refused(orm):
    single, double = (sa.REAL, sa.Float) if orm.database == "postgres" else (sa.Float, sa.Float(53))
    for kind, refused in (single, 1), (double, 0):
        table_with(orm, kind)
        assert len(orm.send([{"v": 2**24 + 1}, {"v": 0.1}], "One")) == refused


@sqlite
def test_a_decimal_that_sqlite_would_round_is_refused(orm):
    table_with(orm, sa.Numeric(30, 9))
    [letter] = orm.send([{"v": "12345678.123456789"}, {"v": "1.123456789"}], "One")
    assert ("every digit" in letter.error, orm.db.rows("v", "one", order="id")) == (True, [(1.123456789,)])


@sqlite
def test_json_is_left_to_the_engines_own_serializer_and_markers(orm):
    table_with(orm, sa.JSON(none_as_null=True))
    assert orm.send([{"v": sa.JSON.NULL}, {"v": None}], "One") == []
    orm.configure(json_serializer=lambda value: f'"{value:%Y}"')
    assert orm.send([{"v": datetime(2026, 1, 1)}], "One") == []
    assert orm.db.rows("v", "one", order="id") == [("null",), (None,), ('"2026"',)]


@sqlite
def test_instances_from_a_session(orm):
    snapshot = orm.sink().snapshot
    with orm_api.Session(orm.engine) as session:
        session.add_all([owner := orm.Owner(), stored := orm.Event()])
        session.commit()
    assert snapshot({"owner": owner})["owner_id"] == 1
    with pytest.raises(ValueError, match="expired"):
        snapshot(stored)
    with pytest.raises(ValueError, match='"events" holds rows of another table'):
        orm.sink("Owner").snapshot(orm.Owner(events=[orm.Event()]))


@sqlite
def test_an_upsert_of_a_loaded_instance_stores_what_a_flush_would(orm):
    with orm_api.Session(orm.engine) as session:
        owners = [orm.Owner(id=1), orm.Owner(id=2)]
        session.add_all([*owners, *(orm.Event(id=id, owner=owners[0]) for id in range(1, 6))])
        session.commit()
        query = session.query(orm.Event).options(orm_api.joinedload(orm.Event.owner))
        events = query.order_by(orm.Event.id).all()
    events[0].owner_id = 2
    events[1].owner = None
    events[2].at = None
    items = [*events[:3], {"id": 4, "owner": None}, orm.Event(id=5, owner=None, owner_id=2)]
    assert orm.send(items, key="id", on_conflict="update") == []
    assert orm.column("owner_id") == [2, None, 1, None, 2]
    assert [at is None for at in orm.column("at")] == [False, False, True, False, False]
    with pytest.raises(TypeError, match=r'"owner" takes an instance of Owner; .* owner_id'):
        orm.sink().snapshot({"owner": 1})


@sqlite
def test_a_uuid_that_is_kept_as_text_is_checked_and_matched(orm):
    table_with(orm, sa.Uuid(as_uuid=False), unique=True)
    text = "6ba7b810-9dad-11d1-80b4-00c04fd430c8"
    [letter] = orm.send([{"v": v} for v in (text, text.upper(), "abc")], "One", key="v", on_conflict="ignore")
    assert 'column "v"' in letter.error
    assert orm.db.rows("v", "one") == [(text.replace("-", ""),)]


@on("sync-postgres")
def test_a_missing_value_of_pandas_leaves_the_primary_key_to_the_database(orm):
    assert orm.send([{"id": needs.module("pandas").NA}]) == []
    assert orm.column("id") == [1]


@sqlite
def test_subclasses_in_one_table_keep_their_kind(orm):
    class Base(orm_api.DeclarativeBase):
        pass

    class Animal(Base):
        __tablename__ = "animals"
        __mapper_args__ = {"polymorphic_on": "kind", "polymorphic_identity": "animal"}  # noqa: RUF012
        id = sa.Column(sa.Integer, primary_key=True)
        kind = sa.Column(sa.String)

    class Dog(Animal):
        __mapper_args__ = {"polymorphic_identity": "dog"}  # noqa: RUF012
        tricks = sa.Column(sa.Integer)

    Base.metadata.create_all(orm.engine)
    SQLAlchemy(orm.engine, Animal)([{}, Dog(tricks=2)])
    SQLAlchemy(orm.engine, Dog)([{}])
    SQLAlchemy(orm.engine, Animal, key="id", on_conflict="update")([{"id": 3, "tricks": 1}, {"id": 4}])
    assert orm.db.rows(table="animals") == [
        (1, "animal", None),
        (2, "dog", 2),
        (3, "dog", 1),
        (4, "animal", None),
    ]


@sqlite
def test_another_dialect_says_that_it_is_at_least_once(orm, caplog):
    orm.engine.dialect.name = "other"
    with caplog.at_level(logging.WARNING, "forebay"):
        sink = orm.sink(key="slug", on_conflict="update", add="n")
    assert ("at least once" in caplog.text, sink.has_ledger) == (True, False)
    for _ in range(2):
        sink(numbered([{"slug": "a", "n": 1}]))
    assert orm.column("n") == [2]


@on("async-postgres")
def test_an_async_engine_works_with_either_batcher_while_the_application_uses_it(orm):
    async def query():
        async with orm.engine.connect() as connection:
            return await connection.scalar(sa.text("SELECT count(*) FROM events"))

    async def application():
        async with AsyncBatcher(orm.sink()) as batcher:
            await batcher.write({"n": 0})
        threaded = Batcher(orm.sink(), concurrency=2)
        for n in (1, 2):
            await asyncio.to_thread(threaded.write, {"n": n})
            assert await query() == n + 1
        return await asyncio.to_thread(threaded.close)

    stats = orm.runner.run(application())
    assert (stats.last_error, orm.db.rows(table="forebay_ledger")) == (None, [])


@on("sync-postgres")
def test_a_wrong_password_blames_no_row_and_is_shown_nowhere(orm):
    orm.db.add_user("right")
    engine = sa.create_engine(orm.url().set(username="app", password="canary"))
    sink = SQLAlchemy(engine, orm.Event)
    assert sink.name == f"postgresql://127.0.0.1:{orm.db.server.port}/postgres/events"
    with pytest.raises((Broken, Unavailable)) as raised:
        sink([{}])
    assert "canary" not in f"{raised.value} {raised.value.detail}"


@sqlite
def test_mistakes_are_named(orm):
    with pytest.raises(ValueError, match="give an Engine"):
        SQLAlchemy("sqlite://", orm.Event)
    with pytest.raises(ValueError, match="give a Table or a mapped class"):
        SQLAlchemy(orm.engine, "events")


@on("sync-sqlite", "sync-postgres", "sync-mariadb")
def test_inline_batchers_write_in_a_tests_transaction(orm):
    batcher, other = Batcher(orm.sink()), Batcher(orm.sink("Owner"))
    with orm.reader.connect() as connection, InlineBatchers() as inline:
        inline.use(connection, batcher)
        inline.expect_dead_letters(1)
        other.put({"id": 1})
        batcher.put_many([{"slug": "a"}, {"slug": "a"}, {"slug": "b"}])
        assert connection.scalars(sa.select(orm.Event.slug).order_by("slug")).all() == ["a", "b"]
    assert (orm.rows("slug"), orm.db.ids("owners")) == ([], [1])


@on("async-sqlite", "async-postgres")
def test_inline_batchers_write_in_an_async_tests_transaction(orm):
    async def test():
        async with orm.engine.connect() as connection:
            inline.use(connection)
            await batcher.put({"n": 1})
            return await connection.scalar(sa.select(orm.Event.n))

    batcher = AsyncBatcher(orm.sink())
    with InlineBatchers() as inline:
        assert orm.runner.run(test()) == 1
        with pytest.raises(TypeError, match="not a SQLAlchemy connection"):
            inline.use(orm.engine)
    assert orm.rows("n") == []


@sqlite
def test_inline_batchers_fail_on_a_dead_letter(orm):
    with pytest.raises(AssertionError, match='no column "m"'), InlineBatchers():
        Batcher(orm.sink()).put({"m": 1})
