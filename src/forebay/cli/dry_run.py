"""`pipe --dry-run`: reads the input by the rules of a real run, and notes what would be written."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

from forebay import BadItem, Batcher, Unreadable
from forebay.cli.file_input import FileInput
from forebay.cli.inputs import Input, PipeRun
from forebay.model.parcel import Parcel
from forebay.model.traits import SinkTraits
from forebay.rows import as_mapping
from forebay.sources.files.formats.base import Parser
from forebay.sources.files.records import InputError, Row
from forebay.values import narrowest, simplified, sorts_of

_ROWS_KEPT = 5
_MOST_COLUMNS = 2000


@dataclass
class FileReport:
    """What a run would do with one input.

    Attributes:
        outcome: Such as "loaded whole", or "refused: " and the cause.
        layout: What `Parser.describe` says.
        first_unreadable: The origin, error and text of the first rows that could not be read.
    """

    outcome: str = "loaded whole"
    layout: dict[str, object] = field(default_factory=dict)
    rows: int = 0
    first_rows: list[Row] = field(default_factory=list)
    unreadable: int = 0
    first_unreadable: list[dict[str, str]] = field(default_factory=list)


@dataclass
class Preview:
    """What `--dry-run` shows.

    Attributes:
        columns: The name, type and remark of each column that the rows have.
        errors: What would fail the run, apart from the files that are refused.
    """

    files: dict[str, FileReport] = field(default_factory=dict)
    columns: list[dict[str, str]] = field(default_factory=list)
    ddl: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)


class DryRun(Batcher[Any]):
    """Stands in for the batcher. It is never started, and keeps only the first rows of each file.

    Attributes:
        traits: Those of the sink, less any that would change the destination.
    """

    def __init__(self, sink: SinkTraits) -> None:
        super().__init__(sink.sink, handle_sigterm=False)
        self._planned_ddl = sink.start_dry_run() if sink.start_dry_run else None
        self._report = Preview()
        self._sorts: dict[str, set[str]] = {}
        self.traits = replace(sink, make_table=lambda names: self._note_columns([], names))

    def examine(self, reader: Input, run: PipeRun) -> Preview:
        report = self._report
        run.options.on_parser = self._note_layout
        with ExitStack() as cleanup:
            if self._planned_ddl and run.sink.close:
                cleanup.callback(run.sink.close)
            reader.open(run, cleanup)
            try:
                reader.read()
            except InputError as error:
                report.errors.append(str(error))
            if isinstance(reader, FileInput):
                for name, outcome in reader.outcomes().items() if reader.complete() else ():
                    report.files[name] = replace(report.files.pop(name, FileReport()), outcome=outcome)
                refusals = "\n".join(each.outcome for each in report.files.values())
                report.errors += [error for error in reader.errors() if error not in refusals]
            elif report.errors:
                self._file(reader.name).outcome = f"refused: {report.errors.pop()}"
            report.columns = [self._describe_column(name, run) for name in self._sorts]
        return report

    def put_parcel(self, parcel: Parcel[Any], timeout: Any = None) -> None:
        file = self._file(parcel.origin(parcel.positions[0]).rpartition(":")[0])
        rows = []
        for number, item in zip(parcel.positions, parcel.items, strict=True):
            try:
                row = item if isinstance(item, dict | Unreadable) else as_mapping(item)
            except BadItem:
                row = {"": item}  # --map may give a function anything
            if not isinstance(row, Unreadable):
                rows.append(row)
            elif file.unreadable < _ROWS_KEPT:
                text = row.data if isinstance(row.data, str) else row.data.decode(errors="backslashreplace")
                file.first_unreadable.append(
                    {"origin": parcel.origin(number), "error": row.error, "text": text}
                )
            file.unreadable += isinstance(row, Unreadable)
        file.rows += len(rows)
        file.first_rows += rows[: _ROWS_KEPT - len(file.first_rows)]
        if rows:
            self._note_columns(rows, list(dict.fromkeys(chain.from_iterable(rows))))
        if parcel.on_settled:
            parcel.on_settled(parcel.positions)

    def _file(self, name: str) -> FileReport:
        return self._report.files.setdefault(name, FileReport())

    def _note_layout(self, parser: Parser) -> None:
        self._file(parser.sample.name).layout = parser.describe()

    def _note_columns(self, rows: Sequence[Row], keys: Sequence[str]) -> None:
        for key in keys:
            if key in self._sorts or len(self._sorts) < _MOST_COLUMNS:
                sorts = self._sorts.setdefault(key, set())
                with suppress(BadItem):
                    sorts |= sorts_of([simplified(row.get(key)) for row in rows])
        if not self._planned_ddl:
            return
        try:
            self._report.ddl = self._planned_ddl(rows, keys)
        except BadItem:
            # A real run makes dead letters of the rows with a key at fault, and writes the others.
            by_keys: dict[tuple[str, ...], list[Row]] = {}
            for row in rows:
                by_keys.setdefault(tuple(row), []).append(row)
            for own_keys, alike in by_keys.items():
                with suppress(BadItem):
                    self._report.ddl = self._planned_ddl(alike, own_keys)

    def _describe_column(self, name: str, run: PipeRun) -> dict[str, str]:
        table = run.table.column_types()
        found = [each for key, each in table.items() if key == name or each.is_named_by(name)]
        kind = run.options.columns.options.types.get(name) or narrowest(self._sorts[name]) or "no values"
        delete_flag = (run.sink.destination or {}).get("delete")
        if delete_flag and str(name).lower() == delete_flag.lower():
            return {"name": str(name), "type": "boolean", "remark": "marks a delete, and is not stored"}
        if found:
            kind = kind if found[0].made else found[0].type.kind
            return {"name": str(name), "type": kind, "remark": "in the table"}
        remark = "new" if run.sink.makes_columns else "not in the table" if table else ""
        return {"name": str(name), "type": kind, "remark": remark}
