"""SQLAlchemy, with a sync or an async engine."""

import asyncio
import uuid
from datetime import UTC, datetime

import sqlalchemy as sa
from sqlalchemy.dialects import mysql
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.orm import DeclarativeBase, mapped_column, relationship

from forebay.sinks import SQLAlchemy
from tests import needs
from tests.orm.support import BaseOrm


def now():
    return datetime.now(UTC)


class Base(DeclarativeBase):
    pass


class Owner(Base):
    __tablename__ = "owners"
    id = mapped_column(sa.Integer, primary_key=True)
    events = relationship("Event", back_populates="owner")


class Event(Base):
    __tablename__ = "events"
    id = mapped_column(sa.Integer, primary_key=True)
    n = mapped_column(sa.Integer)
    slug = mapped_column(sa.String(10), unique=True)
    owner_id = mapped_column(sa.ForeignKey("owners.id"))
    owner = relationship(Owner, back_populates="events")
    at = mapped_column(sa.DateTime(timezone=True), default=now)
    changed = mapped_column(sa.Uuid, default=uuid.uuid4, onupdate=uuid.uuid4)
    state = mapped_column(sa.String(10), server_default="new", nullable=False)
    text = mapped_column("body", sa.Text().with_variant(mysql.LONGTEXT, "mysql"))
    data = mapped_column(sa.JSON)
    score = mapped_column(sa.Double)
    price = mapped_column(sa.Numeric(5, 2))


class Tally(Base):
    __tablename__ = "tallies"
    __table_args__ = (sa.UniqueConstraint("page", "day"),)
    id = mapped_column(sa.Uuid, primary_key=True, default=uuid.uuid4)
    page = mapped_column(sa.String(10), nullable=False)
    day = mapped_column(sa.Integer, default=1, nullable=False)
    size = mapped_column(sa.Integer, nullable=False)
    hits = mapped_column(sa.Integer, default=100)
    version = mapped_column(sa.Integer)


def enforce_foreign_keys(connection, _):
    connection.cursor().execute("PRAGMA foreign_keys = ON")


class Orm(BaseOrm):
    library = "sync"
    Owner, Event, Tally = Owner, Event, Tally

    def __init__(self, database, db):
        self.database, self.db = database, db
        self.reader = sa.create_engine(self.url(), **self.options())
        Base.metadata.create_all(self.reader)
        self.engines = []
        self.configure()

    def url(self, port=None):
        if self.database == "sqlite":
            return sa.make_url(f"sqlite:///{self.db.path}")
        url = sa.make_url(self.db.server.url_for(port=port))
        return url.set(drivername="mysql+pymysql" if self.database == "mariadb" else "postgresql+psycopg")

    def options(self):
        return {"connect_args": {"ssl_disabled": True}} if self.database == "mariadb" else {}

    def create_engine(self, url, **options):
        return sa.create_engine(url, **self.options(), **options)

    def configure(self, port=None, **options):
        self.engine = self.create_engine(self.url(port), **options)
        self.engines.append(self.engine)
        if self.database == "sqlite":
            sa.event.listen(getattr(self.engine, "sync_engine", self.engine), "connect", enforce_foreign_keys)

    use_port = configure

    def sink(self, model="Event", **options):
        return SQLAlchemy(self.engine, getattr(self, model), **options)

    def rows(self, *names, model="Event"):
        order = (Event.id,) if model == "Event" else (Tally.page, Tally.day)
        query = sa.select(*(getattr(getattr(self, model), name) for name in names)).order_by(*order)
        with self.reader.connect() as connection:
            return [tuple(map(aware, row)) for row in connection.execute(query)]

    def close(self):
        for engine in (self.reader, *self.engines):
            engine.dispose()


class AsyncOrm(Orm):
    library = "async"

    def __init__(self, database, db):
        self.driver = needs.module("aiosqlite" if database == "sqlite" else "asyncpg").__name__
        self.runner = asyncio.Runner()
        super().__init__(database, db)

    def create_engine(self, url, **options):
        url = url.set(drivername=f"{url.get_backend_name()}+{self.driver}", query={})
        if self.driver == "asyncpg":
            options["connect_args"] = {"ssl": False}
        return create_async_engine(url, **options)

    def write(self, sink, batch):
        return self.runner.run(sink(batch))

    def close(self):
        while self.engines:
            self.runner.run(self.engines.pop().dispose())
        self.runner.close()
        super().close()


def aware(value):
    return value.replace(tzinfo=UTC) if isinstance(value, datetime) and not value.tzinfo else value
