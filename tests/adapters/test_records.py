"""What a record says is honoured, and each of its fields is used or named as ignored."""

import csv
import json
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers.utils.chat_template_utils import render_jinja_template

from adapters.answering.fitting import Fitter
from adapters.config import ExamplesConfig
from adapters.tasks import Example, Message, Task, load_task
from adapters.tasks.qa import UNANSWERABLE
from adapters.tuning.dataset import load_dataset
from adapters.tuning.examples import ExampleReader
from gpt.chat.tags import TagTemplate
from gpt.data.formats.cells import parsed
from gpt.errors import GraftError
from tests.helpers import ASCII, SFT_RECIPE, run_sft, write_jsonl

FITTER = Fitter(TagTemplate(), ASCII, 2000)
STORY = "The ferry left late on day {}, since fog lay on the sound."


class Headlines(Task):
    """A plugin that knows nothing of how columns are chosen or reported."""

    columns = {"story": ("source", "story"), "headline": ("headline", "title")}

    def example(self, fields):
        story = fields.text("story") + fields.record.get("dateline", "")
        return Example(self.ask(text=story), fields.texts("headline"), passage=story)

    def score(self, answer, references):
        return {}


@pytest.fixture
def read(tmp_path):
    def examples_and_account(task, records, **columns):
        path = write_jsonl(tmp_path / "a.jsonl", records)
        reader = ExampleReader(
            task if isinstance(task, Task) else load_task(task), [str(path)], columns
        )
        return list(reader), reader.account_for_columns()

    return examples_and_account


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def trained(example):
    row, _ = FITTER.row(example)
    return ASCII.decode(row.tokens[row.trained]).split("<|endoftext|>")[:-1]


def said(example):
    return [content for _, content in example.prompt] + [example.answers[0]]


ASK, YES, NO = turn("user", "Tea?"), turn("assistant", "Yes."), turn("assistant", "No.")


def test_the_dry_run_and_training_say_what_became_of_each_column(graft, capsys, tmp_path, base):
    records = [{"Row": n, "Story": f"P{n}", "Query": "Q", "Our Reply": "A"} for n in range(30)]
    path = write_jsonl(tmp_path / "a.jsonl", records)
    keys = [f"data.path={path}", f"model.base={base}", "data.columns.answer=Our Reply"]
    line = "\ncolumns: story -> passage, query -> question, our_reply -> answer; ignored: row\n"
    assert line in graft("sft", "--config", SFT_RECIPE, "--dry-run", "run.dir=x", *keys)[1]
    run_sft(tmp_path / "run", *keys, "train.max_steps=1")
    assert line in capsys.readouterr().out


@pytest.mark.parametrize("name", ["Daily Post", "scan_{}.pdf", "https://example.org/{}", "", "{}"])
@pytest.mark.parametrize(
    ("task", "decoy", "column", "rest"),
    [
        ("summarization", "source", "body", {"summary": "Late."}),
        ("qa", "document", "text", {"question": "Why?", "answer": "fog"}),
        (Headlines(), "source", "story", {"headline": "Late"}),
    ],
)
def test_running_text_is_chosen_over_a_name(read, task, decoy, column, rest, name):
    records = [{decoy: name.format(n), column: STORY.format(n)} | rest for n in range(300)]
    examples, account = read(task, records)
    assert [example.passage for example in examples] == [STORY.format(n) for n in range(300)]
    assert account.endswith(f"ignored: {decoy}")


@pytest.mark.parametrize(
    ("task", "record", "message"),
    [
        (
            "summarization",
            {"article": STORY, "body": STORY * 2, "summary": "S"},
            "article and body",
        ),
        (
            "instruction",
            {"prompt": "Why?", "answer": "B", "response": STORY},
            "response and answer",
        ),
        (Headlines(), {"story": STORY, "headline": "Late", "title": STORY}, "headline and title"),
    ],
)
def test_columns_that_content_cannot_decide_between_are_named(read, task, record, message):
    with pytest.raises(GraftError, match=f"{message} could each be .* data.columns"):
        read(task, [record])


def test_columns_that_agree_or_take_turns_are_no_conflict(read):
    same = {"context": "P", "question": "Q", "answers": ["a", "b"], "answer": "a"}
    assert read("qa", [same])[0][0].answers == ["a", "b"]
    merged = [{"prompt": "Q", "output": a, "response": b} for a, b in (("x", None), ("", "y"))]
    assert [example.answers for example in read("instruction", merged)[0]] == [["x"], ["y"]]


def test_what_a_plugin_takes_from_the_record_itself_is_not_called_ignored(read):
    record = {"story": "S", "headline": "H", "dateline": "Oslo", "author": "Ada"}
    assert read(Headlines(), [record])[1].endswith("dateline -> dateline; ignored: author")


def test_a_column_that_only_some_records_use_is_counted(read):
    records = [
        {"prompt": "Q", "output": "A"},
        {"prompt": "Q", "messages": [ASK | {"name": "Bo"}, YES]},
    ]
    assert read("instruction", records)[1].endswith("prompt (in 1 of the records), messages.name")


def test_a_named_column_that_is_not_used_is_an_error(read):
    record = {"messages": [ASK, YES], "mine": "Q", "output": "A"}
    with pytest.raises(GraftError, match="input=typo is not used: there is no such column"):
        read("instruction", [record], input="typo")
    with pytest.raises(GraftError, match="instruction=mine is not used"):
        read("instruction", [record], instruction="mine")
    assert said(read("instruction", [record], instruction="mine", messages=None)[0][0]) == [
        "Q",
        "A",
    ]


REQUIRED = {
    "instruction": ["prompt", "output"],
    "summarization": ["article", "summary"],
    "qa": ["context", "question", "answer"],
    "rag": ["context", "question", "answer"],
    "tools": ["question", "answer"],
}
STRUCTURED = {"messages", "conversations", "conversation", "tools", "functions", "function"}


@pytest.mark.parametrize("name", REQUIRED)
@given(data=st.data())
def test_every_text_field_reaches_the_example_or_is_named(tmp_path_factory, name, data):
    task = load_task(name)
    usual = {column for columns in task.columns.values() for column in columns} - STRUCTURED
    more = st.lists(st.sampled_from(sorted(usual | {"notes", "summary2"})), max_size=4)
    record = {c: f"All of <{c}> is here." for c in [*REQUIRED[name], *data.draw(more)]}
    texts = dict(record)
    if "messages" in task.columns and data.draw(st.booleans()):
        record["messages"] = [ASK, YES][: data.draw(st.integers(1, 2))]
    path = write_jsonl(tmp_path_factory.mktemp("r") / "a.jsonl", [record])
    reader = ExampleReader(task, [str(path)])
    try:
        (example,) = reader
    except GraftError as error:
        rivals = re.search(r": ([\w. ]+) could each be", str(error))[1].split(" and ")
        assert len(set(rivals) & set(record)) > 1
        return
    ignored = reader.account_for_columns().split("ignored: ")[1].split(", ")
    reached = "".join([*(content for _, content in example.prompt), *example.answers])
    assert {c for c, text in texts.items() if text not in reached} == set(ignored) & set(texts)


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"instruction": "Be brief.", "question": "Tea?", "answer": "Yes."}, "Be brief.\n\nTea?"),
        ({"instruction": "I", "context": "C", "question": "Q", "answer": "Yes."}, "I\n\nC\n\nQ"),
        ({"question": "Q", "input": "C", "answer": "Yes."}, "Q\n\nC"),
        ({"input": "Q", "context": "C", "answer": "Yes."}, "Q\n\nC"),
        ({"prompt": "Answer: Tea?", "question": "Tea?", "answer": "Yes."}, "Answer: Tea?"),
    ],
)
def test_every_part_of_a_prompt_is_in_it_once(read, record, expected):
    assert said(read("instruction", [record])[0][0]) == [expected, "Yes."]


@pytest.mark.parametrize("write", [lambda value: value, json.dumps, str])
@pytest.mark.parametrize("history", [[["Tea?", "No."]], [ASK, NO]])
def test_earlier_turns_come_before_the_prompt(read, history, write):
    record = {"system": "S", "history": write(history), "prompt": "Sure?", "output": "Yes."}
    assert said(read("instruction", [record])[0][0]) == ["S", "Tea?", "No.", "Sure?", "Yes."]


@pytest.mark.parametrize("task", ["instruction", "tools"])
@pytest.mark.parametrize(
    "mark", [{"weight": 0}, {"weight": 0.0}, {"train": False}, {"masked": True}]
)
def test_a_marked_turn_is_context_and_is_not_trained_on(read, task, mark):
    chats = [
        [ASK, NO | mark, ASK, YES],
        [ASK, YES | {"weight": 1}, ASK, NO | mark],
        [ASK, NO | mark],
    ]
    (middle, last, only), _ = read(task, [{"messages": chat} for chat in chats])
    assert said(middle) == ["Tea?", "No.", "Tea?", "Yes."]
    assert trained(middle) == trained(last) == ["Yes."]
    assert only.is_blank
    assert only.is_undesirable


@pytest.mark.parametrize(("bad", "good"), [(False, True), ("FALSE", "TRUE")])
def test_an_answer_that_is_marked_bad_is_left_out_and_counted(tmp_path, bad, good):
    records = [
        {
            "prompt": f"Q{n}",
            "completion": "Rude" if n % 3 else "Kind",
            "label": bad if n % 3 else good,
        }
        for n in range(60)
    ]
    config = ExamplesConfig(path=str(write_jsonl(tmp_path / "a.jsonl", records)))
    dataset = load_dataset(load_task("instruction"), config, FITTER, 0)
    assert dataset.summary.startswith("17 training")
    assert dataset.summary.endswith("0 with no prompt or no answer, 40 marked as not to be learned")
    assert not any("Rude" in ASCII.decode(row.tokens) for row in dataset.train)


def test_a_label_is_a_mark_only_where_that_is_clear(read):
    def kept(labels, **columns):
        records = [{"prompt": "Q", "output": "A", "label": label} for label in labels]
        return [not example.is_blank for example in read("instruction", records, **columns)[0]]

    assert kept([0, 1, 2]) == [True] * 3
    assert kept(["n/a", False] + [True] * 20) == [True, False] + [True] * 20
    assert kept([1, 0], desirable="label") == [True, False]
    assert kept([1, 0], desirable=None) == [True, True]
    with pytest.raises(GraftError, match=r"line 301: label is 0.*data\.columns\.desirable"):
        kept([1] * 300 + [0])


@pytest.mark.parametrize("columns", [{}, {"output": "chosen"}])
@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "Tea?", "chosen": "Yes.", "rejected": "No."},
        {"prompt": [ASK], "chosen": [YES], "rejected": [NO]},
        {"prompt": "Tea?", "chosen": [ASK, YES], "rejected": [ASK, NO]},
        {"chosen": [ASK, YES], "rejected": [ASK, NO]},
        {"chosen": str([ASK, YES]), "rejected": str([ASK, NO])},
        {"messages": [ASK], "chosen": YES, "rejected": NO},
        {"messages": [ASK, NO], "chosen": [ASK, YES], "rejected": [ASK, NO]},
    ],
)
def test_a_pair_gives_its_chosen_side(read, record, columns):
    (example,), account = read("instruction", [record], **columns)
    assert said(example) == ["Tea?", "Yes."]
    assert "rejected" in account.split("ignored:")[1]


@pytest.mark.parametrize(
    ("task", "record", "columns"),
    [
        ("instruction", {"messages": [ASK, NO], "better": "Yes."}, {"output": "better"}),
        (
            "instruction",
            {"prompt": "Tea?", "output": "No.", "answer": "Yes."},
            {"output": "answer"},
        ),
        ("instruction", {"input": "Tea?", "context": "C", "output": "Yes."}, {"input": None}),
        ("instruction", {"prompt": "Tea?", "output": "Yes.", "label": 0}, {"desirable": None}),
        ("summarization", {"source": "A b.", "text": "C d.", "tldr": "Yes."}, {"text": "text"}),
    ],
)
def test_the_test_split_reads_as_it_was_configured(tmp_path, task, record, columns):
    texts = (re.sub(r"Tea|C d", f"Item {n}", json.dumps(record)) for n in range(20))
    path = str(write_jsonl(tmp_path / "a.jsonl", map(json.loads, texts)))
    task, config = load_task(task), ExamplesConfig(path=path, columns=columns)
    (tmp_path / "test.jsonl").write_text(load_dataset(task, config, FITTER, 0).test_records)
    again, configured = (
        ExampleReader(task, [str(tmp_path / "test.jsonl")]),
        ExampleReader(task, [path], columns),
    )
    first, second = again
    assert first.answers == ["Yes."]
    assert sum(example in (first, second) for example in configured) == 2


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [ASK, YES | {"reasoning_content": "It is cold."}]},
        {"messages": [ASK, YES | {"thinking": "It is cold.", "reasoning": None}]},
        {"prompt": "Tea?", "reasoning": "It is cold.", "output": "Yes."},
        {
            "messages": [
                turn("user", [{"type": "text", "value": "Tea?"}]),
                turn(
                    "assistant",
                    [
                        {"type": "thinking", "thinking": "It is cold."},
                        {"type": "text", "text": "Yes."},
                    ],
                ),
            ]
        },
    ],
)
def test_reasoning_is_trained_on_before_the_answer(read, record):
    (example,), _ = read("instruction", [record])
    assert example.questions == ["Tea?"]
    assert trained(example) == ["<think>\nIt is cold.\n</think>\n\nYes."]


def test_a_part_that_is_not_text_is_refused(read):
    picture = turn("user", [{"type": "image", "value": "cat.png"}])
    with pytest.raises(GraftError, match="the message is not text"):
        read("instruction", [{"messages": [picture, YES]}])
    with pytest.raises(GraftError, match="a message has only role, body"):
        read("instruction", [{"messages": [{"role": "user", "body": "Tea?"}, YES]}])


@pytest.mark.parametrize("code", ["    a = 1\n    b = 2", "\treturn a", " a\n b"])
def test_indents_stay(read, code):
    records = [
        {"prompt": code, "completion": f"\n{code}\n"},
        {"messages": [turn("user", code), turn("assistant", code)]},
    ]
    for example in read("instruction", records)[0]:
        text = ASCII.decode(FITTER.row(example)[0].tokens)
        assert text == f"<|user|>\n{code}\n<|assistant|>\n{code}<|endoftext|>"


@given(st.text(" \t\nab", max_size=8))
def test_the_exported_template_keeps_the_same_indents(text):
    template = TagTemplate()
    (rendered,), _ = render_jinja_template(
        [[turn("user", text)]], chat_template=template.as_jinja(ASCII), add_generation_prompt=True
    )
    assert rendered == ASCII.decode(template.encode([Message("user", text)], ASCII)[0])


@given(st.lists(st.text("ab '\"\\,[]{}\n", min_size=1), max_size=4))
def test_a_list_is_read_as_python_and_numpy_print_it(texts):
    array = np.array(texts, dtype=object)
    assert parsed(str(texts)) == parsed(str(array)) == texts
    assert parsed(str({"text": array, "at": np.array([3], np.int32)})) == {"text": texts, "at": [3]}


@pytest.mark.parametrize(
    ("cell", "answers"),
    [
        ("['fog', 'the fog']", ["fog", "the fog"]),
        ("{'text': ['fog'], 'answer_start': [3]}", ["fog"]),
        ("[]", [UNANSWERABLE]),
        ("['x']", ["['x']"]),
        ("[sic] fog", ["[sic] fog"]),
    ],
)
def test_a_list_in_a_cell_is_a_list_unless_the_passage_has_it(tmp_path, cell, answers):
    with (tmp_path / "a.csv").open("w") as file:
        csv.writer(file).writerows([["context", "question", "answers"], ["a = ['x']", "Q", cell]])
    assert next(iter(ExampleReader(load_task("qa"), [str(tmp_path / "a.csv")]))).answers == answers


def test_arguments_are_an_object_however_often_they_were_encoded(read):
    def answer(arguments):
        call = {"function": {"name": "f", "arguments": arguments}}
        return read("tools", [{"messages": [ASK, turn("assistant", None, tool_calls=[call])]}])[0][
            0
        ]

    arguments = {"a": 1}
    for _ in range(4):
        assert answer(arguments).answers == ['<call>{"name": "f", "arguments": {"a": 1}}']
        arguments = json.dumps(arguments)
    with pytest.raises(GraftError, match="arguments of f are no JSON object"):
        answer('"one"')


def test_a_lone_text_is_trained_on_whole_and_half_an_example_is_not(read, tmp_path, base):
    (example,), _ = read("instruction", [{"id": 1, "text": "Q: Tea?\nA: Yes."}])
    assert trained(example) == ["Q: Tea?\nA: Yes."]
    labelled = [{"text": f"Tea {n}?", "category": "drinks"} for n in range(20)]
    with pytest.raises(GraftError, match="no column for the instruction"):
        read("instruction", labelled)
    keys = [f"data.path={tmp_path}/a.jsonl", f"model.base={base}", "data.columns.text=text"]
    run = run_sft(tmp_path / "run", "task=instruction", "train.max_steps=1", *keys)
    assert (run / "result" / "adapter_model.safetensors").exists()


@pytest.mark.parametrize(
    "text",
    [
        '{"from": "Bob", "content": "Hello"}',
        '{"role": "engineer", "name": "Al"}',
        '[{"role": "user", "name": "Al"}]',
    ],
)
def test_json_that_is_no_chat_is_text_like_any_other(read, text):
    (example,), _ = read("instruction", [{"prompt": text, "output": text}])
    assert (example.prompt, example.answers) == ([Message("user", text)], [text])


@pytest.mark.parametrize(
    ("task", "column", "others"),
    [
        ("instruction", "input", {"instruction": "Shorten it.", "output": "Fog."}),
        ("summarization", "article", {"summary": "Fog."}),
        ("qa", "context", {"question": "Why?", "answer": "fog"}),
    ],
)
@pytest.mark.parametrize("wrap", [dict, lambda part: [part]])
def test_what_an_object_holds_beside_its_text_is_named(read, task, column, others, wrap):
    (example,), account = read(task, [{column: wrap({"title": "Late", "text": STORY}), **others}])
    assert example.passage == STORY
    assert account.endswith(f"ignored: {column}.title")


def test_true_and_false_are_trained_as_json_writes_them(read):
    examples, _ = read("instruction", [{"prompt": "Is it?", "output": v} for v in (True, False)])
    assert [example.answers for example in examples] == [["true"], ["false"]]


def test_a_key_with_two_values_is_refused(tmp_path):
    path, task = tmp_path / "a.jsonl", load_task("instruction")
    path.write_text('{"prompt": "A", "output": "B", "output": "B"}\n')
    assert [example.answers for example in ExampleReader(task, [str(path)])] == [["B"]]
    path.write_text(path.read_text() + '{"prompt": "A", "output": "B", "output": "C"}\n')
    with pytest.raises(GraftError, match=r"line 2: .*two values for 'output'"):
        list(ExampleReader(task, [str(path)]))
    with pytest.raises(GraftError, match="two values for 'content'"):
        parsed('[{"role": "user", "content": "A", "content": "B"}]')
