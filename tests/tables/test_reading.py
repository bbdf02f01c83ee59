import csv
import io
import json
import tracemalloc

import pandas as pd
import pyarrow as pa
import pyarrow.json
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchdata_kit import AudioCorpus, DataError
from torchdata_kit.storage.location import Location
from torchdata_kit.storage.publishing import write
from torchdata_kit.tables.reading import read_table

ROWS = [
    {"name": "0100", "mel_path": "a.npy", "caption": "NA", "duration": 7.5, "snr": 20},
    {"name": "None", "mel_path": "é [1].npy", "caption": 'a, "b"; c|d', "duration": 10.0, "snr": 3},
    {"name": "7", "mel_path": "c.npy", "caption": "2020-01-01", "duration": None, "snr": None},
]
COLUMNS = {"keys": ["mel_path"], "text": ["name", "caption"], "numbers": ["duration"]}


def saved(rows=ROWS, delimiter="\t", **options):
    file = io.StringIO()
    writer = csv.DictWriter(file, rows[0], delimiter=delimiter, lineterminator="\n", **options)
    writer.writeheader()
    writer.writerows(rows)
    return file.getvalue()


def read(data, **options):
    location = Location.of("memory://tables/list.tsv")
    write(location, data.encode() if isinstance(data, str) else data)
    return read_table(location, **(options or COLUMNS))


def rows(data, **options):
    return read(data, **options).arrow.to_pylist()


def captions(body):
    return [row["caption"] for row in rows("mel_path\tcaption\tsnr\n" + body)]


CLEAN = saved()
HEADER, BODY = CLEAN.split("\n", 1)
SAVED_FORMS = {
    "clean": CLEAN,
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-le"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "blank lines": "\n" + CLEAN.replace("\n", "\n\n  \n"),
    "rows of empty fields": CLEAN + '\t\t\t\t\n\t\n""\t""\t""\t""\t""\n',
    "no final newline": CLEAN.removesuffix("\n"),
    "end-of-file mark": CLEAN + "\x1a",
    "trailing spaces": CLEAN.replace("\n", "  \n"),
    "spaces around fields": CLEAN.replace("\t", " \t "),
    "title": "My clips, exported\t\t\t\t\n\n" + CLEAN,
    "excel hint": "sep=,\n" + saved(delimiter=","),
    "names": " Name\tMel Path\tCAPTION \tDuration\tSNR\n" + BODY,
    "camel case": CLEAN.replace("mel_path", "melPath"),
    "comma": saved(delimiter=","),
    "pipe": saved(delimiter="|"),
    "semicolon": saved(delimiter=";").replace("7.5", "7,500").replace("10.0", "10"),
    "decimal commas with tabs": CLEAN.replace("7.5", "7,5").replace("10.0", "10,0"),
    "NA for a number": CLEAN.replace("2020-01-01\t", "2020-01-01\tn/a"),
    "no-break spaces around a field": CLEAN.replace("NA", "\xa0NA\xa0"),
    "spaces in json": "\n".join(map(json.dumps, ROWS)).replace('"NA"', '" NA "'),
    "all quoted": saved(delimiter=",", quoting=csv.QUOTE_ALL),
    "empty columns": CLEAN.replace("\n", "\t\t\n"),
    "delimiter after each row": HEADER + "\n" + BODY.replace("\n", "\t\n"),
    "delimiter after the header": HEADER + "\t\n" + BODY,
    "pandas index": "".join(f"{i or ''}\t{x}\n" for i, x in enumerate(CLEAN.split("\n")[:-1])),
    "joined by cat": (saved(ROWS[:1]).encode("utf-8-sig") + saved(ROWS[1:]).encode("utf-8-sig")),
    "json lines": "\r\n\r\n".join(map(json.dumps, ROWS)).encode("utf-8-sig"),
    "parquet": pd.DataFrame(ROWS, index=[5, 3, 4]).to_parquet(),
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_a_file_as_people_save_it_gives_the_clean_rows(form):
    assert rows(SAVED_FORMS[form]) == ROWS


def test_a_table_is_read_from_any_storage(folder):
    write(location := Location.of(folder) / "[a]*.tsv", CLEAN.encode())
    assert read_table(location, **COLUMNS).arrow.to_pylist() == ROWS


def test_a_dataframe_may_hold_paths_numbers_and_gaps_where_text_is_expected(tmp_path):
    frame = pd.DataFrame({"Mel Path": [tmp_path, "b"], "name": [1, 2], "caption": [None, "x"]})
    assert read_table(frame.set_index("name"), **COLUMNS).arrow.to_pylist() == [
        {"name": "1", "mel_path": str(tmp_path), "caption": ""},
        {"name": "2", "mel_path": "b", "caption": "x"},
    ]


@pytest.mark.parametrize("last", [{}, {"snr": 2.5}, {"name": 7}, {"late": [1]}])
def test_a_long_json_file_keeps_values_that_its_first_rows_did_not_foretell(last):
    records = [ROWS[2]] * 300 + [{**ROWS[2], **last}]
    found = rows("\n".join(map(json.dumps, records)))
    assert len(found) == 301
    assert found[-1] == {**records[-1], "name": "7"}


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (["1", "", "-3"], [1, None, -3]),
        (["1", "2.5e1", "inf"], [1.0, 25.0, float("inf")]),
        (["1,5", "2"], [1.5, 2.0]),
        (["True", "FALSE"], [True, False]),
        *[
            (each, each)
            for each in (["1", "0100"], ["1", "NA"], ["nan"], ["1,234"], ["1", "9" * 20], ["+44"])
        ],
    ],
)
def test_other_columns_are_numbers_only_if_nothing_is_lost(written, expected):
    found = [row["x"] for row in rows("mel_path\tx\n" + "".join(f"a\t{x}\n" for x in written))]
    assert found == expected
    assert list(map(type, found)) == list(map(type, expected))


def test_lone_quotes_are_text_and_swallow_no_row():
    written = ['"Hello', 'a 12" disc', '"Go," he said', 'ends"here', "plain", '"']
    assert captions("".join(f"a\t{each}\t1\n" for each in written)) == written


def test_a_quoted_field_may_hold_lines_and_the_next_row_knows_its_own():
    table = read('mel_path\tcaption\tsnr\n\na\t"one\n\n""two"""\t1\nb\tthree\t2\n')
    assert table.arrow["caption"].to_pylist() == ['one\n\n"two"', "three"]
    assert [table.place(row)[-6:] for row in range(2)] == ["line 3", "line 6"]


field = st.text(' "\t,;|ab0é\u2028', max_size=6)


@given(st.lists(st.tuples(field, field), min_size=1, max_size=6), st.sampled_from("\t,;|"))
def test_what_the_csv_module_writes_is_read_back(pairs, delimiter):
    written = [{"name": name, "mel_path": "a", "caption": caption} for name, caption in pairs]
    trimmed = [{key: value.strip() for key, value in row.items()} for row in written]
    assert rows(saved(written, delimiter)) == trimmed


def test_a_file_without_a_header_has_no_quoting():
    found = rows('a|"One|1\r\n\r\nb|two"|2\n', keys=["mel_path"], headerless="|")
    assert found == [{"0": "a", "1": '"One', "2": "1"}, {"0": "b", "1": 'two"', "2": "2"}]
    with pytest.raises(DataError, match="line 2: the row has 3 fields"):
        read("a|b\na|b|c\na|b\n", headerless="|")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (CLEAN + "x\ty\n", "line 5: the row has 2 fields, but the table has 5"),
        ("mel_path,caption,split\na,x,\nb,one, two,\nc,z,\n", "line 3: the row has 4 fields"),
        ("mel_path,caption,\na,x,\nb,one, two\nc,z,\n", "line 3: field 3 is 'two'"),
        ('mel_path\tcaption\na\t"one\nb\ttwo"\n', "line 2: a quote opens here .* line 3"),
        ("\nmel_path\tMel Path\n", "line 2: the column 'mel_path' appears twice"),
        (CLEAN.encode("cp1252"), "line 3: byte 0xe9"),
        (BODY + HEADER, "line 1: a row stands above the header"),
        ("mel_path\tduration\na\t1\n\nb\t3 s\n", "line 4: duration is '3 s'"),
        ("mel_path\tduration\na\t1,234\n", "line 2: duration .* decimals or thousands"),
        ("mel_path;duration\na;1.234\nb;2,5\n", "line 3: duration .* other rows"),
        ("path\tcaption\na\tb\n", "column named mel_path, but its columns are .'path', 'caption'"),
        ("Some notes", "column named mel_path, but it starts with 'Some notes"),
        ("", "it is empty"),
        (b"PK\3\4", "workbook"),
        (b"PAR1 cut", "Parquet"),
        ('{"mel_path": "a"}\n' * 300 + '{"mel_path": "a", "mel_path": "b"}', "line 301.* twice"),
        ('{"mel_path": "a"}\n' * 300 + '{"mel_path": "a"}{"mel_path": "b"}', "line 301"),
        ('{"mel_path": "a"}\n' * 300 + "null", "line 301"),
        ('{"mel_path": "a"}\n' * 300 + '{"mel_path": "\\udc00"}', "line 301"),
        ('{"mel_path": "a"}\n' * 300 + '{"x":' + "[" * 10**5, "line 301.* 100 levels"),
        ('{"path": "a"}', r"its columns are \['path'\]"),
        ("mel_path" + ",x" * 10**6, "10,000 columns"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_what_is_ambiguous_is_refused_with_its_line(data, message):
    with pytest.raises(DataError, match=f"list.tsv.*{message}"):
        read(data)


def test_a_row_of_up_to_16_mib_is_read_and_a_longer_one_is_refused():
    assert len(captions(f"a\t{'x' * (15 << 20)}\t1\n")[0]) == 15 << 20
    with pytest.raises(DataError, match=r"line 2: .* 16 MiB"):
        captions(f"a\t{'x' * (16 << 20)}\t1\nb\tc\t1\n")


def test_an_endless_row_is_refused_without_reading_it(tmp_path):
    with open(tmp_path / "huge.tsv", "wb") as file:
        file.write(b"mel_path\n")
        file.truncate(4 << 30)
    tracemalloc.start()
    try:
        with pytest.raises(DataError, match=r"line 2: .* 16 MiB"):
            read_table(Location.of(tmp_path / "huge.tsv"), **COLUMNS)
        assert tracemalloc.get_traced_memory()[1] < 100 << 20
    finally:
        tracemalloc.stop()


pieces = st.sampled_from([*'"\t,;|\n\r {}[]:\\.-e10\0\ufeff', "mel_path", "duration", "null", "٣"])
junk = st.lists(pieces).map(lambda each: "".join(each).encode()) | st.binary(max_size=4)


@settings(max_examples=500)
@given(st.sampled_from(sorted(SAVED_FORMS)), st.integers(0, 3000), st.integers(0, 30), junk)
def test_a_damaged_file_is_read_or_is_a_data_error(form, start, cut, junk):
    data = SAVED_FORMS[form]
    data = data.encode() if isinstance(data, str) else data
    start %= len(data)
    try:
        table = read(data[:start] + junk + data[start + cut :], **COLUMNS, headerless="|")
    except DataError:
        return
    table.arrow.validate(full=True)
    assert table.lines is None or len(table.lines) == len(table.arrow)


@pytest.mark.parametrize("line", ["null", "  null"])
def test_a_null_line_is_refused_even_if_arrow_takes_it_for_a_row(monkeypatch, line):
    read_json = pyarrow.json.read_json

    def as_arrow_15(file, *options):
        return read_json(io.BytesIO(file.read().replace(b"null", b"{}")), *options)

    monkeypatch.setattr(pyarrow.json, "read_json", as_arrow_15)
    with pytest.raises(DataError, match="line 301: each line must be one JSON object"):
        read('{"mel_path": "a"}\n' * 300 + line)


@pytest.mark.parametrize(
    "read", [lambda file: read_table(Location.of(file)), lambda file: AudioCorpus(file).table]
)
def test_running_out_of_memory_is_not_called_damage(tmp_path, monkeypatch, read):
    def fail(*arguments, **options):
        raise pa.ArrowMemoryError("malloc of size 64 failed")

    pyarrow.parquet.write_table(pa.table({"audio_path": ["a.wav"]}), tmp_path / "m.parquet")
    monkeypatch.setattr(pyarrow.parquet.ParquetFile, "__init__", fail)
    with pytest.raises(MemoryError):
        read(tmp_path / "m.parquet")
