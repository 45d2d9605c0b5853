"""`graft generate --input` and `graft chat`."""

import csv
import io
import json
from dataclasses import replace

import pytest

import graft as api
from adapters import plugins
from adapters.answering import whole_files
from adapters.manifest import Manifest
from adapters.task_files import open_task
from adapters.tuning.prompts import PromptReader
from gpt.generate.engine import Engine
from tests.helpers import ROOT, random_model, save_model, write_jsonl
from tests.serving import peft_adapter

GREEDY = {"temperature": 0, "max_new_tokens": 6}
OPTIONS = ["--temperature=0", "--max-new-tokens=6", "--dtype=float32"]


@pytest.fixture(scope="module")
def adapters(tmp_path_factory, base):
    folder = tmp_path_factory.mktemp("adapters")
    for seed, (name, task) in enumerate({"chat": "instruction", "qa": "qa", "qa2": "qa"}.items()):
        peft_adapter(base, folder / name, seed)
        replace(Manifest(), task=task).write(folder / name)
    return folder


@pytest.fixture(scope="module")
def model(base, adapters):
    return api.load(base, adapters, dtype="float32")


def read_jsonl(path):
    return list(map(json.loads, path.read_text().splitlines()))


def interrupt_at_step(monkeypatch, number):
    steps = iter(range(10**9))

    def step(engine, real=Engine.step):
        if next(steps) == number:
            raise KeyboardInterrupt
        real(engine)

    monkeypatch.setattr(Engine, "step", step)


def test_each_record_keeps_its_fields_and_its_place(graft, tmp_path, base, adapters, model):
    passages = ["Box 1 is red.", "Long. " * 99, "", "A, b."]
    rows = [{"ID": n, "Our Text": p, "Question": "Which?"} for n, p in enumerate(passages)]
    command = [
        "generate",
        base,
        "--adapter",
        adapters / "qa",
        "--column=passage=Our Text",
        *OPTIONS,
    ]
    command += ["--input", write_jsonl(tmp_path / "a.jsonl", rows), "--out"]
    assert "1 too_long, 1 blank" in graft(*command, tmp_path / "b.jsonl")[1]
    answered = read_jsonl(tmp_path / "b.jsonl")
    assert [{name: one[name] for name in rows[0]} for one in answered] == rows
    first, last = model.generate([f"{p}\n\nWhich?" for p in passages[::3]], "qa", **GREEDY)
    assert [one["generated"] for one in answered] == [first, "", "", last]
    assert [one["finish_reason"] for one in answered[1:3]] == ["too_long", "blank"]
    graft(*command, tmp_path / "b.csv")
    with (tmp_path / "b.csv").open(newline="") as table:
        assert [*csv.DictReader(table)] == [one | {"ID": str(one["ID"])} for one in answered]


def test_lines_are_prompts_and_answers_may_be_the_next_input(tmp_path, model):
    (tmp_path / "a.txt").write_text("one\n\n" + "x" * 200 + "\ntwo\n")
    model.generate_file(tmp_path / "a.txt", tmp_path / "b.jsonl", "base", **GREEDY)
    model.generate_file(tmp_path / "b.jsonl", tmp_path / "c.jsonl", "chat", **GREEDY)
    one, blank, long, two = read_jsonl(tmp_path / "c.jsonl")
    assert (blank["finish_reason"], long["finish_reason"]) == ("blank", "too_long")
    for field, adapter in ("generated", "base"), ("generated_2", "chat"):
        assert [one[field], two[field]] == model.generate(["one", "two"], adapter, **GREEDY)


def chat_of(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]


SQUAD = {"title": "T", "paragraphs": [{"context": "Is it? No.", "qas": [{"question": "Name it"}]}]}


@pytest.mark.parametrize(
    ("task", "record", "inputs", "turns"),
    [
        ("instruction", {"instruction": "a", "input": "b", "output": ""}, {"text": "a\n\nb"}, 0),
        ("instruction", {"messages": chat_of(*"abc")}, {"text": "c"}, 2),
        ("instruction", {"messages": chat_of(*"abcd"), "label": False}, {"text": "c"}, 2),
        ("instruction", {"text": "a"}, {"text": "a"}, 0),
        ("summarization", {"dialogue": ["tl;dr: a.", "b."]}, {"text": "tl;dr: a. b."}, 0),
        ("qa", SQUAD, {"passage": "Is it? No.", "question": "Name it"}, 0),
        ("qa", {"prompt": "A b. Who?"}, {"passage": "A b.", "question": "Who?"}, 0),
        ("rag", {"question": "Who?"}, {"question": "Who?"}, 0),
        ("tools", {"messages": chat_of(*"abc"), "tools": [{"name": "f"}]}, {"text": "c"}, 2),
        (f"{ROOT}/docs/example-plugin/graft_sentiment.py", {"text": "a"}, {"review": "a"}, 0),
    ],
)
def test_a_record_needs_no_answer(tmp_path, monkeypatch, task, record, inputs, turns):
    monkeypatch.setattr(plugins, "_from_files", {})
    path = write_jsonl(tmp_path / "a.jsonl", [record])
    ((kept, query),) = PromptReader(open_task(task), str(path), {}).queries()
    assert (query.inputs, len(query.history)) == (inputs, turns)
    assert kept.keys() >= record.keys() - {"paragraphs"}
    assert len(query.functions) == len(record.get("tools", ()))


@pytest.mark.parametrize("name", ["b.jsonl", "b.csv"])
def test_a_run_goes_on_after_ctrl_c_and_half_a_write(tmp_path, monkeypatch, model, name):
    monkeypatch.setattr(whole_files, "WINDOW", 3)
    (source := tmp_path / "a.txt").write_text("".join(f"Line {n}\n" for n in range(12)))
    out, whole = tmp_path / name, tmp_path / f"whole-{name}"
    settings = {"adapter": "chat", "max_new_tokens": 6, "seed": 1}
    counts = model.generate_file(source, whole, **settings)
    interrupt_at_step(monkeypatch, 15)
    with pytest.raises(KeyboardInterrupt):
        model.generate_file(source, out, **settings)
    assert 0 < out.stat().st_size < whole.stat().st_size
    out.write_bytes(out.read_bytes()[:-5])
    for _ in range(2):
        assert model.generate_file(source, out, **settings) == counts
        assert out.read_bytes() == whole.read_bytes()


def test_changes_are_noticed_and_no_other_file_is_replaced(tmp_path, model):
    rows = [{"context": "Box 1 is red.", "question": "Which?", "other": "Why?"}]
    source, out = write_jsonl(tmp_path / "a.jsonl", rows), tmp_path / "b.jsonl"
    theirs, edited = write_jsonl(tmp_path / "c.jsonl", [rows[0] | {"id": 1}]), tmp_path / "d.jsonl"
    usual = {"source": source, "out": out, "adapter": "qa", **GREEDY}
    model.generate_file(**usual)
    model.generate_file(**usual | {"out": edited})
    edited.write_text(edited.read_text() + "mine")
    other = api.load(save_model(random_model(1), tmp_path / "other"), dtype="float32")
    before = {path: path.read_bytes() for path in tmp_path.glob("*.*")}
    for change, cause in (
        ({"source": theirs}, "another input"),
        ({"columns": {"question": "other"}}, "another prompt"),
        ({"adapter": "qa2"}, "another adapter:"),
        ({"max_new_tokens": 7}, "another max_new_tokens:"),
        ({"out": source}, "is an input"),
        ({"source": tmp_path, "out": tmp_path / "new.jsonl"}, "is an input"),
        ({"source": tmp_path / "*.jsonl", "out": tmp_path / "new.jsonl"}, "is an input"),
        ({"out": theirs}, "was not written by this command"),
        ({"out": edited}, "has been changed since"),
        ({"out": tmp_path / "b.txt"}, "must end in .jsonl"),
        ({"adapter": None}, "name one adapter"),
        ({"columns": {"question": "none"}}, "--column question="),
    ):
        with pytest.raises(api.GraftError, match=cause):
            model.generate_file(**usual | change)
    with pytest.raises(api.GraftError, match="another prompt, model"):
        other.generate_file(source, out)
    assert {path: path.read_bytes() for path in tmp_path.glob("*.*")} == before


def test_a_chat_keeps_its_history_through_ctrl_c_and_a_message_that_is_too_long(
    graft, monkeypatch, base, adapters, model
):
    said = [{"role": "system", "content": "S"}, *chat_of("a")]
    first = model.chat(said, "chat", **GREEDY)
    said += chat_of("a", first, "b")[1:]
    second, alone = (model.chat(chat, "chat", **GREEDY) for chat in (said, said[::3]))
    assert second != alone
    command = ["chat", base, "--adapter", adapters / "chat", "--system=S", *OPTIONS]
    monkeypatch.setattr("sys.stdin", io.StringIO(f"stop\n/clear\na\n\n{'x' * 200}\nb"))
    interrupt_at_step(monkeypatch, 2)
    code, output, errors = graft(*command)
    assert code == 0
    assert output.endswith(f"\n{first}\n\n{second}\n")
    assert errors.startswith("error: the prompt has")
    assert graft(*command, "--top-p=2")[0] == 1
