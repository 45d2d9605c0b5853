import csv
import io
import json
import pickle
import zipfile
from datetime import datetime

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpt.data.formats import office, tables
from gpt.data.formats.numbers import JSON_DECODER, to_json
from gpt.data.formats.records import read_records
from gpt.data.sources.parts import File
from gpt.errors import GraftError

COLUMNS = ("prompt", "response", "text", "summary", "source")
PAIRS = [{"prompt": f"Count to {n}.", "response": "Counted."} for n in range(3)]
ROWS = "".join(f"{pair['prompt']},{pair['response']}\n" for pair in PAIRS)

cells = st.text(st.sampled_from('ab 1,;|"\t\né'), max_size=8)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("records")

    def read(name, content, notify=print):
        if isinstance(content, str):
            (folder / name).write_text(content, encoding="utf-8")
        else:
            content.save(folder / name)
        return [record.fields for record in read_records(File(folder / name), COLUMNS, notify)]

    return read


@given(
    st.from_regex(r"-?(0|[1-9][0-9]{0,20})(\.[0-9]{1,20})([eE][+-]?[0-9]{1,2})?", fullmatch=True)
)
def test_a_number_keeps_its_spelling_and_its_value(read, number):
    line = f'{{"response": {number}, "nested": [{{"x": {number}}}, 2]}}'
    (record,) = pickle.loads(pickle.dumps(read("a.jsonl", line)))
    assert str(record["response"]) == f"{record['nested'][0]['x']}" == number
    assert to_json(record) == line
    assert record == json.loads(json.dumps(record)) == json.loads(line)
    assert read("a.csv", f"prompt,response\nx,{number}")[0]["response"] == number


@given(values)
def test_other_values_are_written_as_the_json_module_writes_them(value):
    assert to_json(value) == to_json(JSON_DECODER.decode(json.dumps(value))) == json.dumps(value)


@given(
    st.lists(st.fixed_dictionaries({"text": values}), max_size=4),
    st.sampled_from(["a.json", "a.jsonl"]),
    st.sampled_from([None, 2]),
    st.sampled_from(["[%s]", "[\n%s\n]\n", "[ %s\n]"]),
    st.sampled_from([",", ",\n", "\n, ", "\n\n,\n"]),
    st.sampled_from(["\n", "\n\n", "\n\ufeff", ""]),
)
def test_json_is_read_however_it_is_laid_out(read, records, name, indent, array, comma, gap):
    written = [json.dumps(record, indent=indent, ensure_ascii=False) for record in records]
    assert read(name, array % comma.join(written)) == read(name, gap.join(written)) == records


def test_json_values_and_their_lines_are_followed_across_blocks(read):
    records = [{"text": "x" * n} for n in range(1000)]
    series = "".join(json.dumps(record, indent=1) + "\n" for record in records)
    assert read("a.json", series) == read("a.json", json.dumps(records, indent=1)) == records
    with pytest.raises(GraftError, match=r"line 3002: not valid JSON .* starts on line 3001"):
        read("a.json", series + '{"text": "cut"\n{"text": "next"}\n')


def test_a_wrapper_is_named_and_a_record_with_data_is_no_wrapper(read):
    notes = []
    assert read("a.json", json.dumps({"version": 2, "data": PAIRS}), notes.append) == PAIRS
    assert notes[0].endswith("ignored: version")
    assert read("a.json", '{"text": "a", "data": [1]}') == [{"text": "a", "data": [1]}]


@given(
    st.lists(st.tuples(cells.map("x".__add__), cells), min_size=1, max_size=5),
    st.sampled_from(",;|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["", "Summary\n", "Summary%s\n\n", '"Text"\nExported in May\n']),
)
def test_cells_come_back_as_the_csv_module_wrote_them(read, rows, delimiter, quoting, title):
    writer = csv.writer(text := io.StringIO(), delimiter=delimiter, quoting=quoting)
    writer.writerows([("id", "text"), *rows])
    found = read("a.csv", title.replace("%s", delimiter) + text.getvalue())
    assert found == [{"id": first, "text": second} for first, second in rows]


@pytest.mark.parametrize("title", ["Response", "Prompt,", "Source,Gazette", "Text\n\nSummary"])
def test_a_title_that_names_a_column_is_a_title(read, title):
    notes = []
    assert read("a.csv", f"{title}\nprompt,response\n{ROWS}", notes.append) == PAIRS
    assert title.split()[0].strip(",") in notes[0]


def test_a_row_that_names_a_column_is_a_row(read):
    found = read("a.csv", ",text,kind\n0,One,summary\n1,source,prompt\n2,Three,\n")
    assert [record["text"] for record in found] == ["One", "source", "Three"]
    assert found[0]["unnamed_1"] == "0"
    with pytest.raises(GraftError, match="line 2: more cells"):
        read("a.csv", "text\nIn short, summary\nSecond\nThird\n")


def test_a_space_after_the_delimiter_is_an_indent_unless_the_header_has_one(read):
    assert read("a.csv", "prompt,response\ndef f():,    pass\n")[0]["response"] == "    pass"
    assert read("a.csv", 'prompt, response\nHi, "Well, hello"\n')[0]["response"] == "Well, hello"


@pytest.mark.parametrize(
    "second",
    [
        f"\ufeffprompt,response\n{ROWS}",
        f'\ufeff"Prompt","Response"\n{ROWS}',
        "response,prompt\n" + "".join(f"Counted.,{pair['prompt']}\n" for pair in PAIRS),
    ],
)
def test_joined_files_read_as_the_files_do(read, second):
    assert read("a.csv", f"\ufeffprompt,response\n{ROWS}{second}") == PAIRS * 2


@given(st.lists(st.tuples(*[st.text('ab ",', max_size=5).map("{}.".format)] * 2), max_size=5))
def test_unquoted_tabs_keep_every_quote_and_row(read, rows):
    rows = [*rows, ('"Open quote', "First."), ('Close quote"', "Second.")]
    found = read("a.tsv", "".join(f"{a}\t{b}\n" for a, b in [("prompt", "response"), *rows]))
    assert [tuple(record.values()) for record in found] == rows


def test_quoted_tabs_are_read_as_pandas_writes_them(read):
    for text in ('Say "hi"', '"Hi"', "a\tb", "def f():\n\treturn 1", "two\n\nparagraphs"):
        writer = csv.writer(content := io.StringIO(), delimiter="\t")
        writer.writerows([("prompt", "response"), ("a", "b"), ("c", text)])
        assert read("a.tsv", content.getvalue())[1] == {"prompt": "c", "response": text}


def test_a_late_stray_quote_is_refused_rather_than_joining_rows(read, monkeypatch):
    monkeypatch.setattr(tables, "QUOTING_SAMPLE_LINES", 1)
    with pytest.raises(GraftError, match="line 4: a quote here joins lines"):
        read("a.tsv", 'prompt\tresponse\n"a"\tb\nc\td\n"Open\te\nClose"\tf\n')


@pytest.mark.parametrize(
    ("value", "number_format", "shown"),
    [
        (1.5, "0.00", "1.50"),
        (0.1 + 0.2, "General", "0.3"),
        (3.0, "General", "3"),
        (2.665, "0.00", "2.67"),
        (1.5, "0.0##", "1.5"),
        (501, "00000", "00501"),
        (0.125, "0.0%", "12.5%"),
        (-1234.5, '"$"#,##0.00', "-$1,234.50"),
        (-1234.5, "#,##0.00_);[Red](#,##0.00)", "(1,234.50)"),
        (2.5, "#,##0.00\\ [$€-407]", "2.50 €"),
        (1500, "0.00E+00", "1500"),
        (True, "General", "TRUE"),
        (datetime(2024, 5, 2), "mm-dd-yy", "2024-05-02"),
        ("  one_x000D_\ntwo", "@", "  one\ntwo"),
    ],
)
def test_a_workbook_cell_is_the_text_that_it_shows(read, value, number_format, shown):
    sheet = openpyxl.Workbook().active
    sheet.append(["text"])
    sheet.cell(2, 1, value).number_format = number_format
    assert read("a.xlsx", sheet.parent) == [{"text": shown}]


def test_every_sheet_is_read_or_named(read):
    workbook, notes = openpyxl.Workbook(), []
    workbook.create_sheet("About").append(["Made in May"])
    with pytest.raises(GraftError, match=r"no header .* 'Made in May'"):
        read("a.xlsx", workbook)
    for name in ("One", "Two"):
        sheet = workbook.create_sheet(name)
        for row in [["Response"], [], ["Prompt", "Response"], *map(dict.values, PAIRS)]:
            sheet.append(list(row))
    assert read("a.xlsx", workbook, notes.append) == PAIRS * 2
    assert notes[-1].endswith("none of the columns: About")


def test_a_damaged_or_vast_workbook_is_refused(read, tmp_path, monkeypatch):
    with pytest.raises(GraftError, match=r"a\.xlsx cannot be read as \.xlsx"):
        read("a.xlsx", "text\nno workbook")
    monkeypatch.setitem(office.MAX_XML_BYTES, ".xlsx", 1000)
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", " " * 2000)
    with pytest.raises(GraftError, match="over 1,000 bytes"):
        list(read_records(File(tmp_path / "a.xlsx"), COLUMNS))
