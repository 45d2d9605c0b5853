import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure

from adapters.answering.fitting import Fitter
from adapters.config import ExamplesConfig
from adapters.retrieval import index as index_module
from adapters.retrieval import passages
from adapters.retrieval.index import Index
from adapters.retrieval.passages import Passage, cut
from adapters.retrieval.store import build_index, open_index
from adapters.tasks import Query, load_task
from adapters.tasks.rag import NOT_FOUND
from adapters.tuning.dataset import load_dataset
from adapters.tuning.examples import ExampleReader
from gpt.chat.tags import TagTemplate
from gpt.errors import GraftError
from gpt.tokenizer import load_tokenizer
from tests.helpers import real_data, write_jsonl

RAG = load_task("rag")


@pytest.fixture
def documents(tmp_path):
    (folder := tmp_path / "documents").mkdir()
    (folder / "bees.md").write_text("\ufeff# Bees\r\n\r\nBees make honey from \ufb02owers.\r\n")
    (folder / "東京.txt").write_text("東京は日本の首都です。")
    write_jsonl(folder / "notes.jsonl", [{"title": "Ships", "text": "A ketch has two masts."}])
    (folder / "package.json").write_text('{"name": "no document"}')
    figure = Figure()
    figure.text(0.1, 0.5, "Granite is an igneous rock.")
    figure.savefig(folder / "rocks.pdf")
    return folder


def found(index, question):
    return [passage.source for passage in open_index(index).search(question, 5)]


def test_each_format_is_found_by_its_words_and_indexing_again_picks_up_changes(graft, documents):
    index = documents / "index"
    assert graft("index", documents, "--out", index)[1].endswith("4 passages\n")
    asked = ["Which flower?", "日本の首都", "how many MASTS", "igneous rocks", "zebras", ""]
    expected = [["bees.md"], ["東京.txt"], ["Ships"], ["rocks.pdf, page 1"], [], []]
    assert [found(index, question) for question in asked] == expected
    (documents / "bees.md").unlink()
    (documents / "new.txt").write_text("Zebras have stripes.")
    graft("index", documents, "--out", index)
    assert (found(index, "honey"), found(index, "zebra")) == ([], ["new.txt"])
    assert not any(str(documents).encode() in path.read_bytes() for path in index.iterdir())


def test_bad_input_is_named_and_nothing_is_lost(graft, tmp_path, documents):
    index = tmp_path / "index"
    assert "something other than an index" in graft("index", documents, "--out", documents)[2]
    graft("index", documents, "--out", index)
    (documents / "torn.pdf").write_bytes(b"%PDF-1.4 and no more")
    assert "torn.pdf cannot be read as PDF" in graft("index", documents, "--out", index)[2]
    (documents / "torn.pdf").rename(index / "mine.pdf")
    assert "mine.pdf" in graft("index", documents / "bees.md", "--out", index)[2]
    assert found(index, "masts") == ["Ships"]
    (index / "passages.arrow").write_bytes(b"")
    with pytest.raises(GraftError, match="damaged"):
        open_index(index)
    with pytest.raises(GraftError, match="no text to index"):
        Index.of([])


@pytest.mark.slow
def test_a_hybrid_index_finds_by_meaning_and_embeds_only_what_is_new(
    monkeypatch, tmp_path, documents
):
    model, index = "sentence-transformers/all-MiniLM-L6-v2", tmp_path / "index"
    build_index([str(documents)], index, model)
    assert found(index, "Which sailing boat?")[0] == "Ships"
    (documents / "new.txt").write_text("Zebras have stripes.")
    embedded = []
    monkeypatch.setattr(
        "adapters.retrieval.store.embed",
        lambda name, texts: embedded.extend(texts) or index_module.embed(name, texts),
    )
    build_index([str(documents)], index, model)
    assert embedded == ["Zebras have stripes."]


@given(
    st.lists(st.sampled_from(["word ", "End. ", "\n", "\n\n", "x" * 700]), max_size=400).map(
        "".join
    )
)
def test_cutting_loses_nothing(text):
    pieces = list(cut(text))
    assert max(map(len, pieces)) <= passages.PASSAGE_CHARS
    assert "".join("".join(pieces).split()) == "".join(text.split())


def test_recall_at_five_on_xquad(tmp_path):
    files = [str(real_data(name)) for name in ("squad_v2_train.json.gz", "xquad_test.json")]
    index = build_index(files, tmp_path / "index", None)
    hits = [
        any(
            one.text in example.passage for one in index.search(example.query.inputs["question"], 5)
        )
        for example in ExampleReader(RAG, files[1:])
    ]
    assert sum(hits) / len(hits) >= 0.95


def test_training_prompts_cite_the_passage_with_the_answer_and_some_have_none():
    examples = list(RAG.arrange(ExampleReader(RAG, [str(real_data("xquad_test.json"))])))
    cited = set()
    for example in (example for example in examples if not example.declines):
        answer, number = re.fullmatch(r"(.*) \[(\d)\]", example.answers[0], re.DOTALL).groups()
        assert answer in re.split(r"(?:^|\n\n)\[\d\] ", example.prompt[0].content)[int(number)]
        cited.add(number)
    declined = [example for example in examples if example.declines]
    assert cited >= {"1", "2", "3"}
    assert 0.08 < len(declined) / len(examples) < 0.25
    assert all(e.answers == [NOT_FOUND] and e.evidence not in e.passage for e in declined)


def test_no_passage_or_question_of_the_test_split_is_shown_in_training():
    config = ExamplesConfig(path=str(real_data("xquad_test.json")), max_length=4000)
    dataset = load_dataset(RAG, config, Fitter(TagTemplate(), load_tokenizer("gpt2"), 4000), 0)
    trained = load_tokenizer("gpt2").decode(
        [t for row in dataset.train for t in row.tokens.tolist()]
    )
    records = list(map(json.loads, dataset.test_records.splitlines()))
    assert records
    assert not [r for r in records if r["context"] in trained or r["question"] in trained]


def test_passages_are_fitted_to_the_context_and_only_what_was_read_can_be_cited():
    ranked = [Passage("a" * 50, "A", 1), Passage("b" * 50, "B", 0.9), Passage("c", "C", 0.2)]
    query = Query({"question": "Why?"}, search=lambda question, count: ranked)
    for room, read in ((1000, 2), (100, 1), (50, 1), (5, 0)):
        prompt = RAG.compose(query, lambda messages, room=room: len(messages[0].content) <= room)
        assert [source.was_read for source in prompt.sources] == [True] * read + [False] * (
            3 - read
        )
        assert len(prompt.messages[0].content) <= room or NOT_FOUND in prompt.grammar
        assert [s.is_cited for s in RAG.cite("So [2]", prompt.sources)] == [False, read == 2, False]


def test_files_of_one_name_are_two_sources_and_one_file_named_twice_is_one(graft, tmp_path):
    for name in ("docs/a/notes.md", "docs/b/notes.md", "docs/b/page.html"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("Bees make honey.")
    (tmp_path / "docs" / "a" / ".graft-lock").touch()
    graft("index", tmp_path / "docs", tmp_path / "docs" / "a", "--out", tmp_path / "index")
    assert sorted(found(tmp_path / "index", "honey")) == ["a/notes.md", "b/notes.md", "page.html"]


def test_index_says_which_column_and_files_it_read(graft, documents, tmp_path):
    (documents / "parts.csv").write_text("code,description\nA1,A pump for the bilge.\n")
    (documents / "tool.py").write_text("KEY = 'bilge'")
    output = graft("index", documents, "--out", tmp_path / "index")[1]
    assert "parts.csv: the text is the column description; ignored: code" in output
    assert "skipped: 1 .py" in output
    assert found(tmp_path / "index", "bilge") == ["parts.csv"]
    (documents / "parts.csv").write_text("code,description\nx = y + 1,Adds one to y.\n")
    assert "code, description could be" in graft("index", documents, "--out", tmp_path / "index")[2]


@pytest.mark.parametrize(
    ("name", "has_index"),
    [("vectors.npy", True), (".notes", True), (".notes", False), ("graft-index.json", False)],
)
def test_index_changes_no_file_of_the_user(graft, documents, tmp_path, name, has_index):
    (index := tmp_path / "index").mkdir()
    if has_index:
        graft("index", documents / "bees.md", "--out", index)
    (index / name).write_text("mine")
    before = {path: path.read_bytes() for path in index.iterdir()}
    assert graft("index", documents, "--out", index)[0] == 1
    assert {path: path.read_bytes() for path in index.iterdir()} == before


def test_an_index_is_not_its_own_input_and_is_built_again_by_newer_readers(
    graft, documents, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr("adapters.retrieval.store.READER_VERSION", 1)
        patch.setattr(passages, "cut", lambda text: ["Misread."])
        graft("index", documents, "--out", index := documents / "index")
    assert "holds the input" in graft("index", index / "*.json", "--out", index)[2]
    assert found(index, "masts") == []
    graft("index", documents, "--out", index)
    assert found(index, "masts") == ["Ships"]
