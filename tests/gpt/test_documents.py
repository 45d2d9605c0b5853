import glob
import json
import zipfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpt.data.formats.documents import read_pieces
from gpt.data.formats.markup import markup_text
from gpt.data.formats.records import Record
from gpt.data.formats.text_column import TEXT_COLUMNS, TextColumn
from gpt.data.sources.parts import File, find_parts
from gpt.errors import GraftError

IDS = [f"A-{n}" for n in range(20)]
PROSE = [f"Pump {n} is serviced every March." for n in range(20)]
CODE = [f"def f{n}(x):\n    return x + {n}" for n in range(20)]
LONG = [text * 20 for text in PROSE]


def texts(records, chosen=None):
    notes = []
    column = TextColumn(chosen, notes.append)
    found = column.texts((Record("here", record) for record in records), "a.csv")
    return [text for _, text in found], notes


def table(**columns):
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


@pytest.mark.parametrize(
    ("columns", "used"),
    [
        ({"code": IDS, "description": PROSE}, "description"),
        ({"code": range(20), "description": IDS}, "description"),
        (
            {"code": IDS, "description": [f"三月に{n}番を点検する。" for n in range(20)]},
            "description",
        ),
        ({"text": PROSE, "content": LONG}, "content"),
        ({"description": PROSE, "code": LONG}, "code"),
        ({"text": ["All rights reserved by the publisher."] * 20, "body": PROSE}, "body"),
        ({"highlights": LONG, "article": PROSE}, "article"),
    ],
)
def test_content_decides_the_column_where_it_is_clear(columns, used):
    (other,) = columns.keys() - {used}
    note = f"a.csv: the text is the column {used}; ignored: {other}"
    assert texts(table(**columns)) == (columns[used], [note])


@pytest.mark.parametrize(
    "columns", [{"code": CODE, "description": PROSE}, {"code": IDS, "remarks": PROSE}]
)
def test_columns_are_named_where_it_is_not(columns):
    with pytest.raises(GraftError, match=f"{', '.join(columns)} could be the text.*--column"):
        texts(table(**columns))
    assert texts(table(**columns), "Code")[0] == columns["code"]


@given(
    st.lists(
        st.dictionaries(st.sampled_from([*TEXT_COLUMNS[1:3], "id", "url"]), st.sampled_from(IDS)),
        min_size=1,
    ),
    st.sampled_from([0, 300]),
)
def test_every_column_is_the_text_or_named_as_ignored(extras, plain):
    records = [{"text": PROSE[0]} | extra for extra in [{}] * plain + extras]
    found, notes = texts(records, "text")
    assert found == [PROSE[0]] * len(records)
    assert all(any(name in note for note in notes) for extra in extras for name in extra)


def test_blank_records_are_counted_and_each_layout_has_its_column():
    found, notes = texts([{"text": float("nan")}, {"text": " "}, {"text": "a"}, {"body": "b"}])
    assert found == ["a", "b"]
    assert notes[1:] == ["a.csv: the text is the column body", "a.csv: left out 2 with no text"]


def text_in(path):
    return "".join(piece.text for piece in read_pieces(File(path)))


def test_a_page_is_its_visible_text(tmp_path):
    (path := tmp_path / "a.html").write_text(
        '<?xml version="1.0" encoding="utf-8"?><html><head><style>p {}</style></head><body>'
        "<h1>Café</h1><script>hidden()</script><p>One <b>w</b>ord\n &amp; 1.50</p>"
        "<pre>def f():\n    pass</pre><table><tr><td>Left</td><td>Right</td></tr></table>"
        "</body></html>" + "<div>" * 300 + "Deep"
    )
    lines = list(filter(None, text_in(path).splitlines()))
    assert lines == ["Café", "One word & 1.50", "def f():", "    pass", "Left", "Right", "Deep"]
    path.write_text("")
    assert text_in(path) == ""
    path.write_text("<div>" * 5000 + "Deep")
    with pytest.raises(GraftError, match="nested too deeply"):
        text_in(path)


def test_a_word_document_keeps_its_tables_and_indents(tmp_path):
    def paragraph(text):
        return f'<w:p><w:r><w:t xml:space="preserve">{text}</w:t></w:r></w:p>'

    body = (
        f"{paragraph('One &amp; two')}<w:tbl><w:tr><w:tc>{paragraph('Cell')}</w:tc></w:tr></w:tbl>"
    )
    with zipfile.ZipFile(path := tmp_path / "a.docx", "w") as archive:
        archive.writestr(
            "word/document.xml",
            '<w:document xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main">'
            f"<w:body>{body}{paragraph('    indented')}</w:body></w:document>",
        )
    assert list(filter(None, text_in(path).splitlines())) == ["One & two", "Cell", "    indented"]
    path.write_text("no document")
    with pytest.raises(GraftError, match=r"a\.docx cannot be read"):
        text_in(path)


def make(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)


def names_in(source, folder, notify=print):
    return [str(part.path.relative_to(folder)) for part in find_parts(str(source), notify=notify)]


def test_a_folder_counts_what_it_skips_and_code_is_read_only_by_name(tmp_path):
    make(tmp_path, "a.py", "b/c.PY", "b/Makefile", ".env", "~$a.docx", "d.png")
    with pytest.raises(GraftError, match=r"holds no .* skipped: .*2 \.py"):
        find_parts(str(tmp_path))
    make(tmp_path, "a.md", "b/a.md")
    (tmp_path / "gone.md").symlink_to("nowhere")
    notes = []
    assert names_in(tmp_path, tmp_path, notes.append) == ["a.md", "b/a.md"]
    (note,) = notes
    for count in ("2 .py", "1 .png", "1 with no suffix", "2 hidden", "1 unreadable"):
        assert count in note
    assert names_in(tmp_path / "**" / "*.py", tmp_path) == ["a.py"]


def test_links_and_loops_are_read_once(tmp_path):
    make(tmp_path, "docs/z/b.txt", "elsewhere/c.txt", "private.txt")
    links = {"z/up": "..", "z/here": ".", "out": "..", "a": "z", "a.txt": "z/b.txt", "me": "me"}
    for name, target in (links | {"more": "../elsewhere"}).items():
        (tmp_path / "docs" / name).symlink_to(target)
    for source in ("docs", "docs/**/*.txt", "docs/**"):
        assert names_in(tmp_path / source, tmp_path) == ["docs/more/c.txt", "docs/z/b.txt"]


@pytest.mark.parametrize("pattern", ["**", "**/*.md", "*/**/b*", "./**/b/**/*", "**/.e*", "a/*/*"])
def test_a_glob_matches_what_pythons_does(tmp_path, monkeypatch, pattern):
    make(tmp_path, "b.md", "a/b/b.md", "a/b/[c]/b/d.txt", "a/.git/b.md", "a/.env")
    monkeypatch.chdir(tmp_path)
    expected = sorted(set(filter(Path.is_file, map(Path, glob.glob(pattern, recursive=True)))))
    assert [part.path for part in find_parts(pattern)] == expected


def test_only_what_graft_wrote_marks_a_folder_as_its_own(tmp_path):
    make(tmp_path, "locked/.graft-lock", "locked/a.txt", "app/manifest.json", "run/report.md")
    (tmp_path / "run" / "run.json").write_text(json.dumps({"format_version": 1, "identity": {}}))
    notes = []
    assert names_in(tmp_path, tmp_path, notes.append) == ["app/manifest.json", "locked/a.txt"]
    assert "1 of Graft's own folders" in notes[0]


def test_a_power_does_not_join_its_base(tmp_path):
    path = tmp_path / "a.html"
    path.write_text("<p>10<sup>2</sup>, <b>2</b><sup><i>-3</i></sup> and the 1<sup>st</sup></p>")
    assert markup_text(File(path)) == "10^2, 2^-3 and the 1st"
