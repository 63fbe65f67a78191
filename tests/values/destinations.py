"""Each destination as a table with an `id` and one column for each type of `CASES` that it has."""

import csv
import json
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from uuid import UUID

from forebay import BadItem, DeadLetters
from forebay.sinks import ClickHouse, Files
from tests import needs
from tests.cli.piping import pipe
from tests.values.cases import ZONE

TABLE = "awkward"


def column_name(type):
    return f"as_{type}"


class Destination:
    """A subclass makes the table, and gives its `types`, its `sink` and a way to `read` it."""

    def write(self, rows):
        """The reason for each row that is refused, by its id."""
        try:
            outcomes = self.call(rows) or [None] * len(rows)
        except BadItem as error:
            if len(rows) == 1:
                return {rows[0]["id"]: str(error)}
            return {id: reason for row in rows for id, reason in self.write([row]).items()}
        pairs = zip(rows, outcomes, strict=True)
        return {row["id"]: str(outcome) for row, outcome in pairs if isinstance(outcome, BadItem)}

    def call(self, rows):
        return self.sink(rows)

    def read(self, type):
        """The values of one column, by their rows' ids."""
        raise NotImplementedError

    def close(self):
        self.sink.close()


_IN_ANY_DATABASE = {
    "smallint": "SMALLINT",
    "bigint": "BIGINT",
    "decimal": "DECIMAL(10, 2)",
    "double": "DOUBLE PRECISION",
    "boolean": "BOOLEAN",
    "text": "TEXT",
    "date": "DATE",
}
_SQL_TYPES = {
    "sqlite": _IN_ANY_DATABASE | {"timestamp": "DATETIME", "json": "JSON"},
    "postgres": _IN_ANY_DATABASE
    | {
        "single": "REAL",
        "varchar": "VARCHAR(5)",
        "enum": "member",
        "bytes": "BYTEA",
        "uuid": "UUID",
        "timestamp": "TIMESTAMP",
        "instant": "TIMESTAMPTZ",
        "time": "TIME",
        "json": "JSONB",
        "integers": "INT[]",
    },
    "mysql": _IN_ANY_DATABASE
    | {
        "single": "FLOAT",
        "varchar": "VARCHAR(5)",
        "enum": "ENUM('10', 'abc')",
        "set": "SET('a', 'b')",
        "year": "YEAR",
        "bytes": "BLOB",
        "timestamp": "DATETIME(6)",
        "instant": "TIMESTAMP(6) NULL",
        "time": "TIME(6)",
        "json": "JSON",
    },
}
# For what a driver does not read back as the Python value: the expression to select, and its conversion.
_SQL_READERS = {
    "sqlite": {
        "decimal": ("{}", lambda number: Decimal(str(number))),
        "boolean": ("{}", {0: False, 1: True}.__getitem__),
        "date": ("{}", date.fromisoformat),
        "timestamp": ("{}", datetime.fromisoformat),
        "json": ("CAST({} AS TEXT)", json.loads),
    },
    "postgres": {"single": ("{}::float8", float)},
    "mysql": {
        "single": ("{} + 0e0", float),
        "boolean": ("{}", {0: False, 1: True}.__getitem__),
        "set": ("{}", lambda text: set(text.split(","))),
        "instant": ("UNIX_TIMESTAMP({})", lambda seconds: datetime.fromtimestamp(float(seconds), UTC)),
        "time": ("{}", lambda duration: (datetime.min + duration).time()),
        "json": ("{}", json.loads),
    },
}


class Driver(Destination):
    """`SQLite`, `Postgres` or `MySQL`."""

    def __init__(self, dialect, db):
        self.dialect, self.db, self.types = dialect, db, _SQL_TYPES[dialect]
        self.url = f"sqlite:///{db.path}" if dialect == "sqlite" else db.server.url
        if dialect == "postgres":
            db.sql("CREATE TYPE member AS ENUM ('10', 'abc')")
        db.create(f"id INT, {_definitions(self.types)}", TABLE)
        self.sink = db.sink(TABLE)

    def read(self, type):
        name = column_name(type)
        expression, convert = _SQL_READERS[self.dialect].get(type, ("{}", lambda value: value))
        found = self.db.sql(f"SELECT id, {expression.format(name)} FROM {TABLE} WHERE {name} IS NOT NULL")
        return {id: _converted_if_possible(convert, value) for id, value in found}


def _definitions(types):
    return ", ".join(f"{column_name(type)} {declared}" for type, declared in types.items())


def _converted_if_possible(convert, value):
    """SQLite keeps a value that its column cannot convert."""
    try:
        return convert(value)
    except (ValueError, TypeError, KeyError, ArithmeticError):
        return value


class SQLAlchemyTable(Destination):
    def __init__(self, dialect, orm):
        import sqlalchemy as sa
        from sqlalchemy.dialects import mysql

        from forebay.sinks import SQLAlchemy

        self.types = {
            "smallint": sa.SmallInteger,
            "bigint": sa.BigInteger,
            "decimal": sa.Numeric(10, 2),
            "double": sa.Double,
            "boolean": sa.Boolean,
            "text": sa.Text,
            "enum": sa.Enum("10", "abc", name="member"),
            "bytes": sa.LargeBinary,
            "uuid": sa.Uuid,
            "date": sa.Date,
            "timestamp": sa.DateTime,
            "time": sa.Time,
            "json": sa.JSON(none_as_null=True),
        }
        if dialect == "postgres":
            self.types |= {"instant": sa.DateTime(timezone=True), "integers": sa.ARRAY(sa.Integer)}
            self.types |= {"single": sa.REAL, "varchar": sa.String(5)}
        elif dialect == "mysql":
            self.types |= {"timestamp": mysql.DATETIME(fsp=6), "instant": mysql.TIMESTAMP(fsp=6)}
            self.types |= {"time": mysql.TIME(fsp=6), "year": mysql.YEAR, "set": mysql.SET("a", "b")}
            self.types |= {"single": sa.FLOAT, "varchar": sa.String(5)}
        columns = [sa.Column(column_name(type), declared) for type, declared in self.types.items()]
        self.table = sa.Table(TABLE, sa.MetaData(), sa.Column("id", sa.Integer), *columns)
        self.table.create(orm.reader)
        self.dialect, self.orm, self.sink = dialect, orm, SQLAlchemy(orm.engine, self.table)

    def call(self, rows):
        return self.orm.write(self.sink, rows)

    def read(self, type):
        if type in ("single", "instant"):  # which the library would round, or give in the server's zone
            return Driver.read(self, type)
        column = self.table.c[column_name(type)]
        query = self.table.select().with_only_columns(self.table.c.id, column)
        with self.orm.reader.connect() as connection:
            return dict(connection.execute(query).all())

    @property
    def db(self):
        return self.orm.db

    def close(self):
        """The engine is the fixture's."""


class DjangoTable(Destination):
    def __init__(self, dialect, orm):
        from django.db import connection, models
        from django.test.utils import isolate_apps

        from forebay.integrations.django import DjangoModel

        self.types = {
            "smallint": models.SmallIntegerField(null=True),
            "bigint": models.BigIntegerField(null=True),
            "decimal": models.DecimalField(max_digits=10, decimal_places=2, null=True),
            "double": models.FloatField(null=True),
            "boolean": models.BooleanField(null=True),
            "text": models.TextField(null=True),
            "bytes": models.BinaryField(null=True),
            "uuid": models.UUIDField(null=True),
            "date": models.DateField(null=True),
            "instant": models.DateTimeField(null=True),
            "time": models.TimeField(null=True),
            "json": models.JSONField(null=True),
        }
        if dialect != "sqlite":
            self.types["varchar"] = models.CharField(max_length=5, null=True)
        fields = {column_name(type): field for type, field in self.types.items()}
        fields["id"] = models.IntegerField(primary_key=True)
        meta = type("Meta", (), {"app_label": "shop", "db_table": TABLE})
        with isolate_apps():
            self.model = type("Awkward", (models.Model,), {"__module__": __name__, "Meta": meta, **fields})
        with connection.schema_editor() as editor:
            editor.create_model(self.model)
        self.sink = DjangoModel(self.model)

    def read(self, type):
        name = column_name(type)
        return dict(self.model.objects.filter(**{f"{name}__isnull": False}).values_list("id", name))


class ClickHouseTable(Destination):
    # Each type, and the conversion of its text.
    _TYPES = (
        ("smallint", "Int16", int),
        ("bigint", "Int64", int),
        ("decimal", "Decimal(10, 2)", Decimal),
        ("double", "Float64", float),
        ("single", "Float32", float),
        ("boolean", "Bool", json.loads),
        ("text", "String", str),
        ("enum", "Enum8('10' = 1, 'abc' = 2)", str),
        ("uuid", "UUID", UUID),
        ("date", "Date32", date.fromisoformat),
        ("timestamp", "DateTime64(6, 'UTC')", datetime.fromisoformat),
        ("instant", f"DateTime64(6, '{ZONE}')", lambda text: _EPOCH + timedelta(microseconds=int(text))),
        ("time", "Time64(6)", time.fromisoformat),
        ("integers", "Array(Nullable(Int32))", lambda text: json.loads(text.lower())),
    )

    def __init__(self, server):
        needs.module("clickhouse_connect")
        self.server, self.url = server, server.url
        self.types = {type: f"Nullable({declared})" for type, declared, _ in self._TYPES}
        self.types["integers"] = "Array(Nullable(Int32))"
        columns = f"id Int32, {_definitions(self.types)}"
        server.sql(
            f"SET enable_time_time64_type = 1; CREATE OR REPLACE TABLE {TABLE} ({columns}) ENGINE = Memory"
        )
        self.sink = ClickHouse(server.url, TABLE)

    def read(self, type):
        name, convert = column_name(type), next(each[2] for each in self._TYPES if each[0] == type)
        value = {"instant": f"toUnixTimestamp64Micro({name})", "single": f"toFloat64({name})"}.get(type, name)
        found = self.server.sql(f"SELECT id, toString({value}) AS v FROM {TABLE} WHERE {name} IS NOT NULL")
        return {row["id"]: convert(row["v"]) for row in found}


_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class ParquetFolder(Destination):
    def __init__(self, folder):
        needs.module("fsspec")
        pa = needs.module("pyarrow")
        self.types = {
            "smallint": pa.int16(),
            "bigint": pa.int64(),
            "decimal": pa.decimal128(10, 2),
            "double": pa.float64(),
            "single": pa.float32(),
            "boolean": pa.bool_(),
            "text": pa.string(),
            "bytes": pa.binary(),
            "date": pa.date32(),
            "timestamp": pa.timestamp("us"),
            "instant": pa.timestamp("us", "UTC"),
            "time": pa.time64("us"),
            "integers": pa.list_(pa.int32()),
        }
        fields = [("id", pa.int32()), *((column_name(type), each) for type, each in self.types.items())]
        self.folder, self.rows = folder, None
        self.sink = Files(folder, format="parquet", schema=pa.schema(fields))

    def read(self, type):
        self.rows = self.rows or needs.module("pyarrow.parquet").read_table(self.folder).to_pylist()
        return {row["id"]: row[column_name(type)] for row in self.rows}


class Cells:
    """A CSV file that `forebay pipe` loads into the table of another destination."""

    def __init__(self, target, folder):
        self.target, self.folder = target, folder
        self.types, self.read, self.close = target.types, target.read, target.close

    def write(self, rows):
        path, state = self.folder / "cells.csv", self.folder / "state"
        with open(path, "w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, list({key: None for row in rows for key in row}))
            writer.writeheader()
            writer.writerows(rows)
        result = pipe(path, self.target.url, "--table", TABLE, "--dir", state, "--keep-going")
        assert result.exit_code == 3, result.stderr
        return {_row_of(letter)["id"]: letter.error for letter in DeadLetters(state)}


def _row_of(letter):
    return json.loads(letter.item) if isinstance(letter.item, str) else letter.item
