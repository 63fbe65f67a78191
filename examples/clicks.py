"""A FastAPI service that records clicks through async SQLAlchemy. Each is on disk before it is acknowledged.

    uvicorn --app-dir examples clicks:app
    curl localhost:8000/clicks -H 'content-type: application/json' -d '{"target": "buy"}'
    curl -X POST localhost:8000/signup/ada

It uses SQLite, or DATABASE_URL, such as postgresql+asyncpg://localhost/shop. Stop the database or kill the
server with -9, and each click is still written exactly once.
"""

import os
from contextlib import asynccontextmanager
from datetime import UTC, datetime

from fastapi import FastAPI, HTTPException
from pydantic import BaseModel
from sqlalchemy import DateTime, ForeignKey
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship

from forebay import AsyncBatcher
from forebay.integrations import asgi
from forebay.sinks import SQLAlchemy


class Base(DeclarativeBase):
    pass


class Member(Base):
    __tablename__ = "members"
    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(unique=True)


class Click(Base):
    __tablename__ = "clicks"
    id: Mapped[int] = mapped_column(primary_key=True)
    target: Mapped[str]
    member_id: Mapped[int | None] = mapped_column(ForeignKey("members.id"))
    member: Mapped[Member | None] = relationship()
    at: Mapped[datetime] = mapped_column(DateTime(timezone=True), default=lambda: datetime.now(UTC))


class NewClick(BaseModel):
    target: str


engine = create_async_engine(os.environ.get("DATABASE_URL", "sqlite+aiosqlite:///clicks.db"))
Session = async_sessionmaker(engine)
clicks = AsyncBatcher(SQLAlchemy(engine, Click), dir="spool/clicks", overflow="spill")


@asynccontextmanager
async def lifespan(app):
    async with engine.begin() as connection:
        await connection.run_sync(Base.metadata.create_all)
    async with asgi.lifespan(clicks)(app):
        yield
    await engine.dispose()


app = FastAPI(lifespan=lifespan)
app.add_middleware(asgi.Backpressure)


@app.post("/clicks", status_code=202)
async def post_click(click: NewClick):
    await clicks.put(click)


@app.post("/signup/{name}", status_code=201)
async def sign_up(name: str):
    async with Session.begin() as session:
        session.add(member := Member(name=name))
        await session.flush()
        if name.startswith("admin"):
            raise HTTPException(409, "that name is reserved")
    await clicks.put(Click(target=f"/signup/{name}", member=member))  # after the commit, so never if it fails
