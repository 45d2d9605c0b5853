"""Splits, and the samples that a limit takes."""

import json
from collections import Counter

import pytest

from adapters.answering.fitting import Fitter
from adapters.config import ExamplesConfig
from adapters.evaluation.comparison import Evaluation
from adapters.tasks import load_task
from adapters.tuning import groups
from adapters.tuning.dataset import load_dataset
from gpt.chat.tags import TagTemplate
from gpt.data.sources.parts import File
from gpt.errors import GraftError
from launch.toy_data import toy_records
from tests.helpers import ASCII, run_sft, write_jsonl

PASSAGE = (
    "Lock {} was built to lift the barges from the river to the canal, "
    "and is still worked by hand on every day of the year."
)


@pytest.fixture
def load(tmp_path):
    def dataset(task, records, seed=0, **keys):
        config = ExamplesConfig(path=str(write_jsonl(tmp_path / "a.jsonl", records)), **keys)
        return load_dataset(load_task(task), config, Fitter(TagTemplate(), ASCII, 300), seed)

    return dataset


def sizes(dataset):
    return len(dataset.train), len(dataset.validation), dataset.test_count


def sides(dataset):
    rows = dataset.train, dataset.validation
    return [*("".join(ASCII.decode(r.tokens) for r in side) for side in rows), dataset.test_records]


def chat(*texts):
    roles = ["user", "assistant"] * len(texts)
    return {"messages": [{"role": r, "content": t} for r, t in zip(roles, texts, strict=False)]}


def questions(counts, passage=PASSAGE):
    return [
        {"context": passage.format(n), "question": f"Q{q}?", "answer": "A1"}
        for n, count in enumerate(counts)
        for q in range(count)
    ]


@pytest.mark.parametrize(
    "inputs",
    [
        ["N/A"],
        ["-", "none"],
        ["No further input is needed for this task."],
        ["<noinput>", *[""] * 5],
    ],
)
@pytest.mark.parametrize("seed", range(3))
def test_a_placeholder_is_no_passage(load, inputs, seed):
    records = [
        {"instruction": f"Spell {n}.", "input": inputs[n % len(inputs)], "output": f"S{n}"}
        for n in range(200)
    ]
    dataset = load("instruction", records, seed)
    assert sizes(dataset) == (170, 10, 20)
    assert len(dataset.clusters) == 170


@pytest.mark.parametrize("opening", ["Hi", PASSAGE])
def test_chats_that_open_alike_are_split_by_what_follows(load, opening):
    records = [chat(opening, "Hello.", f"Item <{n // 2}>?", f"A{n}") for n in range(200)]
    dataset = load("instruction", records)
    assert sizes(dataset) == (170, 10, 20)
    assert all(sum(f"<{n}>" in side for side in sides(dataset)) == 1 for n in range(100))


@pytest.mark.parametrize("passage", ["<{}>", "<{}> " + PASSAGE.format(1)])
def test_real_passages_stay_together_in_a_small_file(load, passage):
    found = sides(load("qa", questions([6] * 10, passage)))
    assert all(sum(f"<{n}>" in side for side in found) == 1 for n in range(10))


@pytest.mark.parametrize("passage", ["Text {}", "N/A"])
def test_copies_in_two_layouts_fall_on_one_side(load, passage):
    alpaca = [
        {"instruction": f"Do <{n}>", "input": passage.format(n), "output": "A"} for n in range(99)
    ]
    chats = [chat(f"{r['instruction']}\n{r['input']}", "A") for r in alpaca]
    found = sides(load("instruction", chats + alpaca))
    assert all(sum(f"<{n}>" in side for side in found) == 1 for n in range(99))


@pytest.mark.parametrize("seed", range(8))
def test_a_passage_too_large_to_hold_out_is_trained_on(load, seed):
    assert sizes(load("qa", questions([160] + [1] * 40), seed)) == (170, 10, 20)


@pytest.mark.parametrize("counts", [[200], [100, 100], [192] + [1] * 8])
def test_a_split_far_from_its_shares_is_an_error(load, counts):
    with pytest.raises(GraftError, match=rf"far from the 170/10/20 .* {counts[0]} share 'lock"):
        load("qa", questions(counts))


def test_clean_data_has_the_fingerprint_that_its_unfinished_runs_hold(load):
    found = [load(task, toy_records(task, 300)).fingerprint for task in ("instruction", "qa")]
    assert found == ["54886e38d6063119", "7112f6b606acfd34"]  # as 0.1.0 gave them
    assert load("qa", toy_records("qa", 300), limit=300).fingerprint == found[1]


def test_resuming_on_other_examples_says_so_and_the_way_on_works(graft, tmp_path, base, sft_keys):
    run, merged = run_sft(tmp_path / "run", *sft_keys, "train.max_steps=1"), tmp_path / "merged"
    with pytest.raises(GraftError, match=r"on other data .* this release .* adapters merge"):
        run_sft(run, *sft_keys, "data.limit=50")
    assert graft("adapters", "merge", run, "--base", base, "--out", merged)[0] == 0
    again = run_sft(tmp_path / "again", *sft_keys, f"model.base={merged}", "train.max_steps=1")
    assert (again / "result").exists()


SORTED = [
    {"context": PASSAGE.format(n), "question": f"Q{q}?", "answer": f"class{n // 100}"}
    for n in range(400)
    for q in range(4)
]


def test_a_limit_takes_a_seeded_sample_of_whole_passages(load, monkeypatch):
    monkeypatch.setattr(groups, "SURVEYED", 100)
    first, again, other = (load("qa", SORTED, seed, limit=202) for seed in (0, 0, 1))
    assert sum(sizes(first)) == 200
    assert {len(cluster) for cluster in first.clusters} == {4}
    assert all(sides(first)[0].count(f"class{n}") > 15 for n in range(4))
    assert first.fingerprint == again.fingerprint != other.fingerprint


def test_a_limit_is_met_among_many_unusable_examples_and_placeholders(load, monkeypatch):
    monkeypatch.setattr(groups, "SPARE", 0)
    records = [
        {"prompt": f"Q{n}" + "?" * 400 * bool(n % 10), "input": "N/A", "output": "Yes"}
        for n in range(600)
    ]
    assert sizes(load("instruction", records, limit=40)) == (34, 2, 4)


def test_a_stream_gives_its_first_examples_and_is_read_no_further(tmp_path, monkeypatch):
    path = write_jsonl(tmp_path / "a.jsonl", [*SORTED, {"broken": 1}])
    monkeypatch.setattr("adapters.tuning.examples.find_parts", lambda *_: [File(path)])
    examples = Evaluation("qa", "hf:owner/name", limit=6).selection[0]
    assert [example.record for example in examples] == SORTED[:6]


def test_evaluation_samples_too_and_counts_the_rows_that_it_leaves_out(graft, tmp_path, base):
    unusable = [SORTED[0] | {"answer": ""}] * 2 + [SORTED[0] | {"label": False}]
    path = write_jsonl(tmp_path / "a.jsonl", SORTED + unusable)
    examples = Evaluation("qa", str(path), limit=120).selection[0]
    assert set(Counter(example.passage for example in examples).values()) == {4}
    assert len({example.answers[0] for example in examples}) == 4
    scores = json.loads(graft("eval", base, "--task=qa", "--data", path, "--limit=1", "--json")[1])
    assert (scores["examples"], scores["left_out"]) == (1, 3)
