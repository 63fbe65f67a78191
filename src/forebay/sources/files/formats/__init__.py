"""The input formats. To add one, write a `Parser` in a module of its own, and give it a row in `FORMATS`."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from typing import NamedTuple

from forebay.sources.files.content import COMPRESSION_SUFFIX
from forebay.sources.files.formats.base import Parser, ReadOptions
from forebay.sources.files.formats.delimited import CSVParser, TSVParser
from forebay.sources.files.formats.json_array import array_or_lines
from forebay.sources.files.formats.json_lines import LineParser
from forebay.sources.files.formats.parquet import ParquetParser
from forebay.sources.files.formats.plain_lines import PlainLineParser
from forebay.sources.files.records import FlagNeeded, InputError, Sample


class Format(NamedTuple):
    suffixes: tuple[str, ...]
    parser: Callable[[Sample, ReadOptions], Parser]


FORMATS = {
    "jsonl": Format(("jsonl", "ndjson", "log"), LineParser),
    "json": Format(("json",), array_or_lines),
    "csv": Format(("csv",), CSVParser),
    "tsv": Format(("tsv", "tab"), TSVParser),
    "lines": Format((), PlainLineParser),
    "parquet": Format(("parquet",), ParquetParser),
}

_BY_SUFFIX = {suffix: name for name, format in FORMATS.items() for suffix in format.suffixes}
_SUFFIX = re.compile(rf"\.([a-z]+)(?:[.-][\d_-]+)?(?:{COMPRESSION_SUFFIX})?$")

_UNREADABLE = {
    rb"PK\x03\x04": "is a zip archive or a workbook; unpack it, or save it as CSV",
    rb"\xd0\xcf\x11\xe0": "is a workbook; save it as CSV",
    rb"(?s:.{257})ustar[\0 ]": "is a tar archive; unpack it, and give the folder",
    rb"SQLite format 3\0": "is a SQLite database; give the input first and the destination last",
}
_READ_WITH_A_FLAG = {
    rb"PAR1\x15": "is a Parquet file; pass --format parquet",
    rb"\xff\xfe\0\0|\0*\xfe\xff\0\0|\0{0,3}(?:[ -~]\0\0\0){2}": "is UTF-32; pass --encoding utf-32",
    rb"\xff\xfe|\xfe\xff|\0?(?:[\t-~]\0){3}": "is UTF-16; pass --encoding utf-16",
}


def format_of(name: str) -> str | None:
    """The format that a file's name stands for, such as "csv" for `Sales.CSV` and `sales.csv.2.gz`."""
    suffix = _SUFFIX.search(os.path.basename(name).lower())
    return _BY_SUFFIX.get(suffix[1]) if suffix else None


def parser_for(sample: Sample, options: ReadOptions, named_like: str | None = None) -> Parser:
    """Input with no known suffix is JSON Lines, or JSON if `options.records` is given.

    Args:
        named_like: The name that gives the format, if it is not the sample's own.
    """
    format = options.format or format_of(named_like or sample.name) or "jsonl"
    for signature, fault in (_UNREADABLE | _READ_WITH_A_FLAG).items() if format != "parquet" else ():
        if re.match(signature, sample.head):
            raise (InputError if signature in _UNREADABLE else FlagNeeded)(f"{sample.name} {fault}")
    parser = FORMATS["json" if options.records and format == "jsonl" else format].parser(sample, options)
    if options.on_parser:
        options.on_parser(parser)
    return parser
