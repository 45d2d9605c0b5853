import csv
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from adapters.answering.fitting import Fitter
from adapters.config import ExamplesConfig
from adapters.tasks import Example, load_task
from adapters.tasks.qa import UNANSWERABLE
from adapters.tuning.dataset import ExampleFeed, load_dataset
from adapters.tuning.examples import ExampleReader, split_by_group
from gpt.chat.messages import Message
from gpt.chat.tags import TagTemplate
from gpt.errors import GraftError
from gpt.tokenizer import load_tokenizer
from launch.toy_data import toy_records
from tests.helpers import ASCII, real_data, write_jsonl

TEMPLATE = TagTemplate()
QA = load_task("qa")
CHAT = [
    Message("system", "Be brief."),
    Message("user", "Hi"),
    Message("assistant", "Yes?"),
    Message("user", "2+2"),
]
OPENAI = [{"role": role, "content": content} for role, content in [*CHAT, ("assistant", "4")]]
SHAREGPT = [
    {"from": {"user": "human", "assistant": "gpt"}.get(m["role"], "system"), "value": m["content"]}
    for m in OPENAI
]


def examples_in(task, path, **columns):
    return list(ExampleReader(load_task(task), [str(path)], columns))


def user(text):
    return [Message("user", text)]


@pytest.mark.parametrize(
    ("task", "record", "expected"),
    [
        (
            "instruction",
            {"instruction": "Add", "input": "2 2", "output": 4},
            Example(user("Add\n\n2 2"), ["4"], "2 2"),
        ),
        (
            "instruction",
            {"instruction": "Add", "context": "", "response": "4"},
            Example(user("Add"), ["4"]),
        ),
        ("instruction", {"prompt": "Add", "completion": " 4"}, Example(user("Add"), ["4"])),
        ("instruction", {"input": "Add", "output": "4"}, Example(user("Add"), ["4"])),
        ("instruction", {"messages": OPENAI}, Example(CHAT, ["4"])),
        ("instruction", {"messages": json.dumps([*OPENAI, OPENAI[1]])}, Example(CHAT, ["4"])),
        ("instruction", {"prompt": OPENAI[:-1], "completion": OPENAI[-1:]}, Example(CHAT, ["4"])),
        ("instruction", {"conversations": SHAREGPT}, Example(CHAT, ["4"])),
        (
            "qa",
            {"context": "P", "question": "Q", "answers": {"text": ["a", "b"]}},
            Example(user("P\n\nQuestion: Q"), ["a", "b"], "P"),
        ),
        (
            "qa",
            {"context": "P", "question": "Q", "answers": {"text": []}},
            Example(user("P\n\nQuestion: Q"), [UNANSWERABLE], "P", declines=True),
        ),
        (
            "qa",
            {
                "paragraphs": [
                    {"context": "P", "qas": [{"question": "Q", "answers": [{"text": "a"}]}]}
                ]
            },
            Example(user("P\n\nQuestion: Q"), ["a"], "P"),
        ),
        (
            "summarization",
            {"source": ["A.", "B."], "target": ["s", "t"]},
            Example(user("A. B.\n\nSummarize the text above."), ["s", "t"], "A. B."),
        ),
        (
            "summarization",
            {"dialogue": "D", "summary1": "s", "summary2": "t"},
            Example(user("D\n\nSummarize the text above."), ["s", "t"], "D"),
        ),
    ],
)
def test_the_usual_layouts_are_recognised(tmp_path, task, record, expected):
    assert examples_in(task, write_jsonl(tmp_path / "a.jsonl", [record])) == [expected]


@pytest.mark.parametrize(
    ("task", "name", "count"),
    [
        ("instruction", "alpaca_gpt4_1k.json", 999),
        ("instruction", "alpaca_9k.json.gz", 9229),
        ("instruction", "chat_messages.json.gz", 300),
        ("summarization", "dialogsum_test.jsonl", 250),
        ("qa", "squad_v2_train.json.gz", 6078),
    ],
)
def test_real_files_are_read_whole(task, name, count):
    assert len(examples_in(task, real_data(name))) == count


@pytest.mark.parametrize(
    ("delimiter", "above"), [(",", ""), (";", "Quiz night\r\n\r\n"), ("\t", "")]
)
def test_a_spreadsheet_gives_the_examples_of_a_clean_file(tmp_path, delimiter, above):
    rows = [["One, two;\nthree", "Code?", "007"], ["Sodium", 'Its "symbol"?', "NA"]]
    clean = write_jsonl(
        tmp_path / "a.jsonl", [{"context": c, "question": q, "answer": a} for c, q, a in rows]
    )
    with (tmp_path / "a.csv").open("w", newline="\r\n", encoding="utf-8-sig") as file:
        file.write(above.replace("\r", ""))
        table = [[" Context", "QUESTION ", "Answer Text", ""], rows[0], [], ["", "", ""], rows[1]]
        csv.writer(file, delimiter=delimiter, lineterminator="\n").writerows(table)
    assert examples_in("qa", tmp_path / "a.csv") == examples_in("qa", clean)


def test_unusual_columns_are_named_in_the_error_and_can_be_mapped(tmp_path):
    path = write_jsonl(
        tmp_path / "a.jsonl", [{"prompt": "a", "output": "b"}, {"prompt": "a", "Our Reply": "b"}]
    )
    with pytest.raises(
        GraftError, match=r"a.jsonl, line 2: no column for the output.*data.columns.output"
    ):
        examples_in("instruction", path)
    write_jsonl(path, [{"prompt": "a", "Our Reply": "b"}])
    assert examples_in("instruction", path, output="our reply") == [Example(user("a"), ["b"])]


def test_only_answers_and_their_stop_are_trained_on():
    ids, spoken = TEMPLATE.encode([*CHAT, Message("assistant", "4")], ASCII)
    assert ASCII.decode(ids) == (
        "<|system|>\nBe brief.\n<|user|>\nHi\n<|assistant|>\nYes?<|endoftext|>"
        "<|user|>\n2+2\n<|assistant|>\n4<|endoftext|>"
    )
    assert ASCII.decode(np.array(ids)[spoken]) == "Yes?<|endoftext|>4<|endoftext|>"


@pytest.fixture(scope="module")
def gpt2():
    return load_tokenizer("gpt2")


TRICKY = st.lists(
    st.sampled_from(["<|user|>", "<|assistant|>", "<|endoftext|>", "<|", "user|>", "\n", " ", "a"])
).map("".join)


@given(TRICKY, TRICKY)
def test_serving_sees_the_prompt_of_training_and_no_message_can_open_a_turn(gpt2, question, answer):
    prompt, _ = TEMPLATE.encode(user(question), gpt2)
    ids, spoken = TEMPLATE.encode([*user(question), Message("assistant", answer)], gpt2)
    assert ids[: spoken.index(True)] == prompt
    text = gpt2.decode(ids)
    assert text.count("<|user|>") == text.count("<|assistant|>") == ids.count(gpt2.end_id) == 1


@given(st.integers(0, 300), st.integers(0, 300), st.integers(70, 400))
def test_a_long_example_loses_passage_but_not_its_question_or_answer(before, after, limit):
    passage = "x" * before + "needle" + "y" * after
    example = Example(QA.ask(passage=passage, question="Where?"), ["needle"], passage)
    row, was_cut = Fitter(TEMPLATE, ASCII, limit).row(example)
    text = ASCII.decode(row.tokens)
    assert text.endswith("Question: Where?\n<|assistant|>\nneedle<|endoftext|>")
    assert text.count("needle") == 2
    assert row.length == limit if was_cut else passage in text


def test_a_cut_answer_teaches_no_stop_and_old_turns_go_first():
    fitter = Fitter(TEMPLATE, ASCII, 60)
    row, _ = fitter.row(Example(CHAT, ["4"]))
    assert ASCII.decode(row.tokens).startswith("<|system|>\nBe brief.\n<|user|>\n2+2\n")
    row, _ = fitter.row(Example(user("Count"), ["1" * 500]))
    assert (row.length, ASCII.decode(row.tokens[-2:])) == (60, "11")
    assert fitter.row(Example(user("?" * 80), ["no room"])) is None


@given(st.lists(st.integers(0, 30), min_size=30), st.integers(0, 9))
def test_no_group_is_in_two_splits(groups, seed):
    groups = [*groups, 31, 32]
    splits = split_by_group(groups, list(map(str, groups)), (0.85, 0.05, 0.1), seed)
    assert sorted(item for split in splits for item in split) == sorted(groups)
    assert sum(len(set(split)) for split in splits) == len(set(groups))
    assert splits[0]
    assert splits[1]


def test_the_limit_counts_usable_examples_and_each_epoch_has_each_once(tmp_path):
    records = [
        {"context": "", "question": "?", "answer": "a"},
        {"context": "c", "question": "?" * 300, "answer": "a"},
        *toy_records("qa", 99),
    ]
    config = ExamplesConfig(path=str(write_jsonl(tmp_path / "a.jsonl", records)), limit=40)
    dataset = load_dataset(QA, config, Fitter(TEMPLATE, ASCII, 128), seed=0)
    assert (len(dataset.train), len(dataset.validation), dataset.test_count) == (34, 2, 4)
    assert (dataset.blank, dataset.too_long) == (1, 1)
    feed = ExampleFeed(dataset, 400, None, seed=0)
    ends = [0, feed.steps_in(1), feed.steps_in(2)]
    second, first = (
        [id(row) for step in range(*ends[n : n + 2]) for row in feed.rows(step)] for n in (1, 0)
    )
    assert sorted(first) == sorted(second) == sorted(map(id, dataset.train))
    assert first != second


def test_qa_scores_and_free_text():
    names = ["exact_match", "f1", "squad_exact_match", "squad_f1"]
    assert QA.score("The Eiffel tower!", ["x", "eiffel Tower"]) == dict.fromkeys(names, 100)
    assert list(QA.score("big red barn", ["red fox"]).values()) == pytest.approx([0, 40, 0, 40])
    assert QA.score("the passage", [UNANSWERABLE])["f1"] == 0
    for text in ("A b. C d.\nWho?", "A b. C d. Who?", "A b. C d. question: Who?"):
        assert QA.prompt(QA.parse(text)) == "A b. C d.\n\nQuestion: Who?"
