"""Benchmarks by name, from a stand-in for the hub that has their layouts."""

import io
import json

import pyarrow
import pyarrow.parquet
import pytest
import yaml

import graft as api
from adapters.evaluation.comparison import Evaluation
from tests.helpers import write_jsonl
from tests.stand_in_hub import serving_datasets


def mmlu(kind):
    return [
        {"question": f" {kind}{n}? ", "subject": subject, "choices": [*"wxyz"], "answer": n}
        for subject in ("us_law", "art")
        for n in range(3)
    ]


def arc(kind):
    choices = {"text": ["ice", "steam"], "label": ["1", "2"]}
    return [{"question": f"{kind}{n}?", "choices": choices, "answerKey": "2"} for n in range(9)]


def hellaswag(kind):
    common = {"activity_label": "Cook", "ctx_b": "he", "endings": ["eats.", "naps."], "label": "1"}
    return [{"ctx_a": f"{kind}{n}.", **common} for n in range(4)]


LINES = ["", " = Elm = \n", "", " An elm is a tree . \n"]
DATA_SETS = {
    "cais/mmlu": {"all": {"test": mmlu("Q"), "dev": mmlu("D")}, "art": {"test": mmlu("X")}},
    "allenai/ai2_arc": {
        "ARC-Challenge": {"test": arc("Hard"), "train": arc("H")},
        "ARC-Easy": {"test": arc("Q"), "train": arc("T")},
    },
    "Rowan/hellaswag": {"default": {"validation": hellaswag("Q"), "train": hellaswag("T")}},
    "EleutherAI/lambada_openai": {
        "default": {"test": [{"text": "a b"}, {"text": "c d"}]},
        "de": {"test": [{"text": "x y"}]},
    },
    "Salesforce/wikitext": {"wikitext-2-raw-v1": {"test": [{"text": line} for line in LINES]}},
}


def repository(configs):
    files, listed = {}, []
    for config, splits in configs.items():
        for split, rows in splits.items():
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := io.BytesIO())
            files[f"{config}-{split}.parquet"] = file.getvalue()
        paths = [{"split": split, "path": f"{config}-{split}.parquet"} for split in splits]
        listed.append({"config_name": config, "data_files": paths})
    return files | {"README.md": f"---\n{yaml.safe_dump({'configs': listed})}---\n".encode()}


@pytest.fixture(scope="module", autouse=True)
def hub(tmp_path_factory):
    repos = {name: repository(configs) for name, configs in DATA_SETS.items()}
    with (
        pytest.MonkeyPatch.context() as patch,
        serving_datasets(patch, tmp_path_factory.mktemp("hub"), repos),
    ):
        yield


LISTED = "\nA. w\nB. x\nC. y\nD. z\nAnswer:"


@pytest.mark.parametrize(
    ("task", "shots", "prompt", "answer"),
    [
        (
            "mmlu",
            2,
            "The following are multiple choice questions (with answers) about us law.\n\n"
            f"D0?{LISTED} A\n\nD1?{LISTED} B\n\nQ0?{LISTED}",
            "A",
        ),
        ("arc_easy", 1, "Question: T7?\nAnswer: steam\n\nQuestion: Q0?\nAnswer:", "steam"),
        ("arc_challenge", 0, "Question: Hard0?\nAnswer:", "steam"),
        ("hellaswag", 1, "Cook: T3. He naps.\n\nCook: Q0. He", "naps."),
        ("lambada", 1, "c d\n\na", "b"),
    ],
)
def test_a_name_alone_gives_the_harnesss_prompts(task, shots, prompt, answer):
    first = Evaluation(task, shots=shots).questions[0]
    assert (first.query, first.choices[first.gold]) == (prompt, answer)


def test_a_limit_takes_from_every_subject():
    questions = Evaluation("mmlu", limit=4).questions
    assert [(q.preface.split()[-1], q.gold) for q in questions] == [
        (subject, gold) for subject in ("law.", "art.") for gold in (0, 1)
    ]


def test_files_with_other_columns_score_as_the_hubs_data(graft, tmp_path, base):
    def renamed(kind):
        return [{"Asked": row.pop("question"), **row} for row in mmlu(kind)]

    code, output, errors = graft("eval", base, "--task=mmlu", "--shots=1", "--json")
    assert (code, json.loads(output)["examples"]) == (0, 6)
    assert "6 questions lost their start" in errors
    options = {"columns": {"question": "Asked"}, "shots": 1, "shots_from": renamed("D")}
    assert api.evaluate(base, "mmlu", renamed("Q"), **options) == json.loads(output)


def test_wikitexts_rows_are_the_lines_of_one_text(tmp_path, base):
    (text := tmp_path / "wiki.txt").write_text(" \n = Elm = \n \n An elm is a tree . \n")
    assert api.evaluate(base, "wikitext") == api.evaluate(base, "perplexity", text)


def test_a_task_takes_the_columns_that_are_named(graft, tmp_path, base):
    rows = [{"context": "Box 1 is red.", "question": "Which?", "Our Reply": "1"}]
    command = [
        "eval",
        base,
        "--task=qa",
        "--json",
        "--data",
        write_jsonl(tmp_path / "a.jsonl", rows),
    ]
    assert "name one with --column answer=COLUMN" in graft(*command)[2]
    assert json.loads(graft(*command, "--column=answer=Our Reply")[1])["examples"] == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--task=qa", "give --data"),
        ("--task=wikitext --shots=2", "--shots is for"),
        ("--task=mmlu --shots=4", "too few examples for 4 shots"),
        ("--task=mmlu --shots-from=a.csv", "--shots must be at least 1"),
        ("--task=mmlu --column=gold=key", "gold is not one of question"),
    ],
)
def test_a_mistake_is_one_line(graft, base, options, cause):
    code, _, errors = graft("eval", base, *options.split())
    assert (code, errors.count("\n")) == (1, 1)
    assert cause in errors
