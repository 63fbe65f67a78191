"""Making the application's MySQL connection safe for one write, and giving it back as it was.

Outside strict mode the server cuts and zeroes values without an error. A client that is lost in a transaction
keeps its locks until `wait_timeout`, which is 8 hours by default. A TIMESTAMP is read in the session's zone,
and in a zone with summer time one hour repeats. So the write uses that zone's present offset, which leaves
NOW() as it is.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any

from forebay.sinks.sql.mysql.catalog import WAS_SKIPPED, fixed_zone, quarter_hour
from forebay.sinks.sql.table import Row
from forebay.values import Misfit, in_column, skipped_time

_SETTINGS = (
    "SELECT @@sql_mode, @@time_zone, TIMESTAMPDIFF(MINUTE, UTC_TIMESTAMP(), NOW()), @@max_allowed_packet, "
    "@@wait_timeout"
)
_MODES = "STRICT_ALL_TABLES,NO_AUTO_VALUE_ON_ZERO"


class MySQLSettings:
    """Owns a session's own settings until `restore`. Making it replaces them."""

    def __init__(self, execute: Callable[[str], Sequence[Any]], idle_seconds: int) -> None:
        self._execute = execute
        [(self._mode, self._zone, minutes, self.packet_limit, self._idle_seconds)] = execute(_SETTINGS)
        self._offset, offset = fixed_zone(minutes)
        self._set(f"{self._mode},{_MODES}".lstrip(","), offset, min(idle_seconds, self._idle_seconds))

    def restore(self) -> None:
        with suppress(Exception):  # if this fails, the connection is lost, and its settings with it
            self._set(self._mode, self._zone, self._idle_seconds)

    def localize(self, rows: Sequence[Row], name: str, nullable: bool) -> None:
        """Change each time for the TIMESTAMP column `name` to the digits that now mean it in the session."""
        shifts: dict[datetime, timedelta] = {}
        for row in rows:
            if name in row and row[name] is None and not nullable:
                with in_column(name):
                    raise Misfit("NULL", "the server would store the current time")
            if not isinstance(moment := row.get(name), datetime):
                continue
            if moment.utcoffset() is not None:
                row[name] = moment.astimezone(self._offset).replace(tzinfo=None)
                continue
            # A time with no offset is in the session's own zone.
            if (start := quarter_hour(moment)) not in shifts:
                moved = f"CONVERT_TZ('{start}', '{self._zone}', @@time_zone)"
                skipped = WAS_SKIPPED.format(local=start, zone=f"'{self._zone}'")
                [(seconds, was_skipped)] = self._execute(
                    f"SELECT TIMESTAMPDIFF(SECOND, '{start}', {moved}), {skipped}"
                )
                if was_skipped:
                    with in_column(name):
                        raise skipped_time()
                shifts[start] = timedelta(seconds=seconds)
            row[name] = moment + shifts[start]

    def _set(self, mode: str, zone: str, idle_seconds: int) -> None:
        self._execute(f"SET sql_mode = '{mode}', time_zone = '{zone}', wait_timeout = {idle_seconds}")
