"""From bytes to rows, with no files or batcher."""

import json
from decimal import Decimal
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forebay.model.parcel import Unreadable
from forebay.sources.files.decode import MAX_DEPTH, MAX_LINE, decode_line, decode_lines
from forebay.sources.files.formats import parser_for
from forebay.sources.files.formats.base import ReadOptions
from forebay.sources.files.records import InputError, Place, Sample

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)
ROWS = [{"id": 1, "tags": [{"a": 1}]}, {"id": 2}]
ROW = b'{"id": 1}\n'


def decode(line, exact=False):
    before, row, after = decode_lines([b"{}", line, b"{}"], exact)
    assert before == after == {}
    assert repr(row) == repr(decode_line(line, exact))
    return row


@given(st.dictionaries(st.text(), VALUES, max_size=4), st.booleans())
def test_what_json_writes_comes_back_the_same(row, ensure_ascii):
    assert repr(decode(json.dumps(row, ensure_ascii=ensure_ascii).encode())) == repr(row)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("123456789012345678901234567890", 123456789012345678901234567890),
        ("1573120787.4111934", 1573120787.4111934),
        ("0.10000000000000001", 0.1),
        ("0.10000000000000000555", 0.1),
        ("1.100000000000000000000000", 1.1),
        ("0.00012345678901234567", 0.00012345678901234567),
        ("-0.0", -0.0),
        ("0e999", 0.0),
        ("1E+308", 1e308),
        ("5e-324", 5e-324),
        ("1.23456e-322", Decimal("1.23456e-322")),
        ("12345678901234567890.12", Decimal("12345678901234567890.12")),
        ("1.123456789012345678", Decimal("1.123456789012345678")),
    ],
)
def test_a_number_keeps_its_value(text, value):
    assert repr(decode(f'{{"a": {text}}}'.encode())) == repr({"a": value})
    assert repr(decode(f'{{"a": [{{"b": {text} }}]}}'.encode())) == repr({"a": [{"b": value}]})


@pytest.mark.parametrize(
    "text", ["12345678.123456789", "0.10000000000000001", "9007199254740993.0", "9.000000000000001"]
)
def test_an_exact_number_keeps_every_digit(text):
    row = decode(f'{{"a": {text}, "b": [{text}, 1573120787.4111934, 1.50]}}'.encode(), exact=True)
    assert Decimal(str(row["a"])) == Decimal(str(row["b"][0])) == Decimal(text)
    assert list(map(repr, row["b"][1:])) == ["1573120787.4111934", "1.5"]


@pytest.mark.parametrize(
    ("part", "count", "limit"),
    [
        (b"{}", 250_000, "250,000 objects"),
        (b"[]", 250_000, "250,000 objects"),
        (b"0", 2_000_001, "2,000,000 values"),
    ],
)
def test_a_record_that_would_take_too_much_memory_names_the_limit(part, count, limit):
    values = b",".join([part] * count)
    assert limit in decode_lines([b'{"a":[%b]}' % values])[0].error
    assert decode_lines([b'{"a":"%b"}' % values]) == [{"a": values.decode()}]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"secret": "cut', "cut short"),
        (b'{"a": 1e999}', "out of range"),
        (b'{"a": [-1E+999]}', "out of range"),
        (b'{"a": 1e999\n}', "out of range"),
        (b'{"a": 1e-999}', "out of range"),
        (b'{"a": 1e99999999999999999999999}', "out of range"),
        (b'{"a": ' + b"9" * 400 + b".5}", "out of range"),
        (b'{"a": ' + b"9" * 5000 + b"}", "out of range"),
        (b'{"a": NaN}', "NaN"),
        (b'{"a": -Infinity}', "Infinity"),
        (b'{"secret": 1, "secret": 2}', "same key twice"),
        (b'{"a": [{"b": 1, "\\u0062": 2}]}', "same key twice"),
        (b'{"a": "\\ud800"}', "surrogate"),
        (b'{"a": "\\udc00x"}', "surrogate"),
        (b'{"a": "caf\xe9"}', "not UTF-8"),
        (b'{"a": "\xed\xa0\x80"}', "not UTF-8"),
        (b'{"a":' + b"[" * 100_000 + b"]" * 100_000 + b"}", "limit of 200 deep"),
        (b'{"a": 1}{"a": 2}', "trailing characters at column 9"),
        (b"{'secret': 1}", "not JSON"),
        (b"[1, 2]", "an array"),
        (b"null", "null"),
        (b"1.5", "a number"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_line_that_cannot_arrive_intact_is_kept_with_its_cause(line, cause):
    row = decode(line)
    assert cause in row.error
    assert "secret" not in row.error
    assert row.data == (line if cause == "not UTF-8" else line.decode())


@pytest.mark.parametrize(
    "bad",
    [
        [b'{"a": [{}', b"{}]}", b"{},{}"],
        [b'{"a": 1', b'"b": 2}', b"{},{}"],
        [b'{"t": "1:2", "t": 3}'],
        [b'{"t" : 1, "t": 3}'],
        [b'{"t"\t: 1, "t": "\\":"}'],
        [b'{"t": 1, "t": 2}', b'"ab"'],
    ],
)
def test_bad_lines_never_make_up_for_one_another(bad):
    rows = decode_lines([b'{"t": 2}', *bad, b'{"t": 3}'])
    assert [getattr(row, "data", row) for row in rows] == [{"t": 2}, *map(bytes.decode, bad), {"t": 3}]


@pytest.mark.parametrize("number", ["1", "1e100"])
def test_the_stated_depth_is_the_limit(number):
    def nested(depth):
        return ('{"a":' * depth + number + "}" * depth).encode()

    assert decode(nested(MAX_DEPTH)) == json.loads(nested(MAX_DEPTH))
    assert isinstance(decode(nested(MAX_DEPTH + 1)), Unreadable)


def parser(name, head, whole=True):
    return parser_for(Sample(name, head, whole, lambda: [head]), ReadOptions(chunk_records=3))


def check_format(name, head, whole):
    parser(name, head, whole).check()


def can_judge(head):
    return parser("input", head, whole=False).can_check()


def cut(data, breaks=(), name="input", start=Place()):  # noqa: B008
    """The numbered rows of `data`, fed in blocks, and the end of each chunk."""
    reader = parser(name, data[: 2**20], len(data) < 2**20)
    reader.start_at(start, data[: start.offset][-1:])
    edges = [start.offset, *sorted(max(each, start.offset) for each in breaks), len(data)]
    chunks = [chunk for begin, end in pairwise(edges) for chunk in reader.feed(data[begin:end])]
    chunks += reader.finish()
    rows = [pair for chunk in chunks for pair in zip(chunk.numbers, chunk.rows, strict=True)]
    return rows, [chunk.end for chunk in chunks]


AWKWARD = {
    "in.jsonl": (
        '\ufeff{"a": "é\u2028"}\r\n\r\n  \nbad\r\n\ufeff{"a": 2}\n\n\0\0{"a": 3}',
        {1: {"a": "é\u2028"}, 4: "bad", 5: {"a": 2}, 7: {"a": 3}},
    ),
    "in.json": (
        '\ufeff [{"a": "]\\\\"},\r\n{"a": [{"b": "}\\""}]} , 5, "x,]", '
        '{"a": "b\n}, {"a": NaN},{},]\n[{"a": 3}]\n',
        {
            1: {"a": "]\\"},
            2: {"a": [{"b": '}"'}]},
            3: "5",
            4: '"x,]"',
            5: '{"a": "b\n}',
            6: '{"a": NaN}',
            7: {},
            8: {"a": 3},
        },
    ),
    "in.csv": (
        '\ufeffTitle\r\n\r\na;b\r\n1;"é\r\n""x"""\r\n;\r\n2\r3;"y\n4;z\na;b\n5;"v"\n6;w;x\n7;',
        {
            4: {"a": 1, "b": 'é\r\n"x"'},
            7: "2",
            8: '3;"y',
            9: {"a": 4, "b": "z"},
            11: {"a": 5, "b": "v"},
            12: "6;w;x",
            13: {"a": 7, "b": None},
        },
    ),
    "in.tsv": (
        'a\tb\n1\t"Al" Y\n2\t"x\ty"\n3\t5" disk\n4\t"Go\n5\ton"\n6\t"x\n\ty"\n',
        {
            2: {"a": 1, "b": '"Al" Y'},
            3: {"a": 2, "b": "x\ty"},
            4: {"a": 3, "b": '5" disk'},
            5: {"a": 4, "b": '"Go'},
            6: {"a": 5, "b": 'on"'},
            7: {"a": 6, "b": "x\n\ty"},
        },
    ),
}


@pytest.mark.parametrize("name", AWKWARD)
@settings(derandomize=True, max_examples=40)
@given(st.lists(st.integers(0, 100), max_size=6) | st.just(range(100)))
def test_neither_how_the_bytes_arrive_nor_where_reading_resumes_makes_a_difference(name, breaks):
    data, expected = AWKWARD[name][0].encode(), AWKWARD[name][1]
    rows, ends = cut(data, breaks, name)
    assert [(number, getattr(row, "data", row)) for number, row in rows] == list(expected.items())
    for end in ends:
        assert cut(data, breaks, name, end)[0] == [each for each in rows if each[0] > end.number]


@pytest.mark.parametrize(
    ("name", "start", "record", "end"),
    [("in.json", b"[", b'{"id":"%b"},', b"]"), ("in.csv", b"id\n0\n", b"%b\r\n", b"")],
)
def test_a_record_over_the_limit_costs_only_itself(name, start, record, end):
    data = start + record % b"a" + record % (b"x" * (MAX_LINE + 2**20)) + record % b"b" + end
    rows, ends = cut(data, range(0, len(data), 2**20), name)
    before, over, after = (row for _, row in rows[-3:])
    assert (before, after, len(over.data)) == ({"id": "a"}, {"id": "b"}, 2**16)
    assert "16 MiB" in over.error
    assert ends[-1].offset == len(data.rstrip(b",]"))


def test_the_stated_length_is_the_limit():
    longest = b'{"a":"' + b"x" * (MAX_LINE - 8) + b'"}'
    data = longest + b"\n" + longest + b" " * 2**20 + b"x\n" + ROW
    ((_, fits), (_, over), last), (*_, end) = cut(data)
    assert len(fits["a"]) == MAX_LINE - 8
    assert "16 MiB" in over.error
    assert (last, end) == ((3, {"id": 1}), Place(len(data), 3))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (json.dumps(ROWS).encode(), "JSON array"),
        (json.dumps(ROWS, indent=2).encode(), "JSON array"),
        (b'\xef\xbb\xbf[\r\n{"a": 1},\r\n{"a": 2}\r\n]\r\n', "JSON array"),
        (b'[\n  {"a": 1}\n]\n[\n  {"a": 2}\n]\n', "JSON array"),
        (json.dumps(ROWS[0], indent=2).encode(), "several lines"),
        (b'{\n  "a": [\n    {"b": 1}\n  ]\n}\n' * 3, "several lines"),
        (b"id,name\n1,a\n", "--format csv"),
        (b'Report\n\nid;name\r\n1;"a"\r\n2;"b"\r\n3;"c"\r\n', "--format csv"),
        (b'id\tdata\n1\t{"a": 1}\n', "--format csv"),
        (b"word\n" * 50, "not JSON Lines"),
        (ROW.replace(b"\n", b"\r") * 3, "CR alone"),
        (b'web-1 | {"level": 1, "a": 2}\n' * 4, "other text before the JSON object"),
        (b'2026-03-02 09:14:07,123 {"level": 1}\n', "other text before the JSON object"),
        (b"[1, 2]\n[3, 4]\n", "array of values on each line"),
        (b'[{"a": 1}]\n[{"a": 2}]\n', "--format json"),
        *((ROW.decode().encode(name), "UTF-16") for name in ("utf-16", "utf-16-le", "utf-16-be")),
        *((ROW.decode().encode(name), "UTF-32") for name in ("utf-32", "utf-32-le", "utf-32-be")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_format_is_named(data, cause):
    with pytest.raises(InputError, match=cause):
        check_format("input", data, whole=True)


@pytest.mark.parametrize("indent", [None, 1])
def test_an_array_is_known_by_any_long_start(indent):
    data = json.dumps([{"é": [1.5, True, None, "a\n"]}] * 50, indent=indent, ensure_ascii=False).encode()
    for length in range(200, 300):
        with pytest.raises(InputError, match="JSON array"):
            check_format("input", data[:length], whole=False)


@pytest.mark.parametrize(
    "first", [b"[1, 2]", b"[", b"{", b'{"a":', b'[{"a": 1}]', b"[INFO] up", b"id,name", b"\xff", b"\0" * 9]
)
@pytest.mark.parametrize("rows", [1, 2])
def test_a_bad_first_line_is_no_other_format(first, rows):
    check_format("input", first + b"\n" + ROW * rows, whole=True)
    assert can_judge(first + b"\n" + ROW * 2)


def test_a_slow_pipe_is_judged_by_its_first_row():
    assert can_judge(ROW)
    assert can_judge(b"starting\n" + ROW)
    assert not can_judge(b"[\n" + ROW)
    assert not can_judge(b"starting\n")
