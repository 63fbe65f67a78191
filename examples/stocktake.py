"""A stocktake service. Scanners post an ISBN and a count, and the database sees one transaction per batch.

    uvicorn --app-dir examples stocktake:app
    curl localhost:8000/scans -H 'content-type: application/json' -d '{"isbn": "9780141439518", "count": 3}'
    curl localhost:8000/stock/9780141439518

202 means accepted. On 429 or 503 the scan was not, and the scanner sends it again after Retry-After. A scan
of an unknown ISBN becomes a dead letter, and the log gives the command that lists them.
"""

import os
import sqlite3
from contextlib import asynccontextmanager, closing
from datetime import UTC, datetime

from fastapi import FastAPI, HTTPException
from pydantic import BaseModel, Field

from forebay import AsyncBatcher, BadItem, Unavailable
from forebay.integrations import asgi

DATABASE = os.environ.get("STOCKTAKE_DB", "stocktake.db")
CATALOGUE = {"9780141439518": "Pride and Prejudice", "9780141439471": "Frankenstein"}
SCHEMA = """
    PRAGMA journal_mode = WAL;
    CREATE TABLE IF NOT EXISTS stock (isbn TEXT PRIMARY KEY, title TEXT, count INTEGER NOT NULL DEFAULT 0);
    CREATE TABLE IF NOT EXISTS audit (isbn TEXT NOT NULL, count INTEGER NOT NULL, scanned_at TEXT NOT NULL);
"""


class Scan(BaseModel):
    isbn: str = Field(pattern="^[0-9]{13}$")
    count: int = Field(ge=1, le=100_000)


def record(scans):
    """Add the counts to the stock and write the audit rows, all or nothing. It runs off the event loop."""
    try:
        with closing(sqlite3.connect(DATABASE)) as db, db:
            updated = db.executemany("UPDATE stock SET count = count + :count WHERE isbn = :isbn", scans)
            if updated.rowcount < len(scans):
                raise BadItem("unknown ISBN")  # forebay finds out which, and writes the others
            db.executemany("INSERT INTO audit VALUES (:isbn, :count, :scanned_at)", scans)
    except sqlite3.OperationalError as error:  # locked, or the disk is full: no scan is at fault
        raise Unavailable(str(error)) from error


scans = AsyncBatcher(record, name="stocktake", batch_size=50, max_wait=0.1, capacity=256, overflow="reject")


@asynccontextmanager
async def lifespan(app):
    with closing(sqlite3.connect(DATABASE)) as db, db:
        db.executescript(SCHEMA)
        db.executemany("INSERT OR IGNORE INTO stock (isbn, title) VALUES (?, ?)", CATALOGUE.items())
    async with asgi.lifespan(scans)(app):  # on SIGTERM, this writes what has been accepted
        yield


app = FastAPI(lifespan=lifespan)
app.add_middleware(asgi.Backpressure)


@app.post("/scans", status_code=202)
async def post_scan(scan: Scan):
    await scans.put({**scan.model_dump(), "scanned_at": datetime.now(UTC).isoformat()})
    return {"accepted": True}


@app.get("/stock/{isbn}")
def get_stock(isbn: str):
    with closing(sqlite3.connect(DATABASE)) as db:
        found = db.execute("SELECT title, count FROM stock WHERE isbn = ?", [isbn]).fetchone()
    if found is None:
        raise HTTPException(404, "unknown ISBN")
    return {"isbn": isbn, "title": found[0], "count": found[1]}


@app.get("/stats")
def get_stats():
    return scans.stats()
