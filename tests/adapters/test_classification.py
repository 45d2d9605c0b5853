import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score

import graft as api
from adapters.answering.routing import Profile, Router
from adapters.tasks import Example, load_task
from tests.chat_models import chat_model
from tests.helpers import SFT_RECIPE, run_sft, write_jsonl

LABELS = ["card", "card_lost", 'say "hi"', "refund?", "7"]


def rows(count=60, text="text", label="category"):
    draw = random.Random(0)
    return [{text: f"Case {n}", label: draw.choice(LABELS)} for n in range(count)]


@pytest.mark.parametrize("template", ["characters", "mistral_7b_v0_3", "deepseek_r1_distill"])
def test_even_a_random_model_only_ever_answers_with_a_label(graft, tmp_path, base, template):
    model = base if template == "characters" else chat_model(tmp_path / "base", template)
    data = write_jsonl(tmp_path / "rows.jsonl", rows())
    run = run_sft(
        tmp_path / "run", f"model.base={model}", f"data.path={data}", "task=classification"
    )
    answers = api.load(model, run).generate([f"Text {n}" for n in range(30)], temperature=5, seed=1)
    assert set(answers) <= set(LABELS)
    texts = write_jsonl(tmp_path / "texts.jsonl", [{"text": "One"}, {"text": "Two"}])
    graft("generate", model, "--adapter", run, "--input", texts, "--out", tmp_path / "out.jsonl")
    written = (tmp_path / "out.jsonl").read_text().splitlines()
    assert [json.loads(line)["generated"] in LABELS for line in written] == [True, True]
    options = ["--task=classification", "--data", data, "--adapter", run, "--with-base", "--json"]
    for scores in json.loads(graft("eval", model, *options)[1]).values():
        confused = [count for name, count in scores.items() if name.startswith("confused: ")]
        assert scores["stopped"] == 100
        assert 0 < scores["macro_f1"] < 100
        assert confused == sorted(confused, reverse=True) != []


def test_auto_picks_a_classifier_only_when_it_is_asked_to():
    task = load_task("classification")
    examples = [Example(task.ask(text=f"Where is my card {n}?"), ["card"]) for n in range(50)]
    router = Router({"intents": ("classification", Profile.of(task, examples))}, fallback="base")
    assert router.route("What is the capital of France?").name == "base"
    assert router.route("Classify: Where is my card?").name == "intents"
    assert task.parse("Classify: Where is my card?") == {"text": "Where is my card?"}


@given(st.lists(st.tuples(st.sampled_from("abcd"), st.sampled_from("abce")), min_size=1))
def test_macro_f1_is_scikit_learns(pairs):
    wanted, answers = zip(*pairs, strict=True)
    found = load_task("classification").score_all(answers, [Example([], [w]) for w in wanted])
    assert found["macro_f1"] == pytest.approx(100 * f1_score(wanted, answers, average="macro"))


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda n: {"label": n % 2}, "2 labels: 0, 1"),
        (lambda n: {"label": [0, 1.0, 1][n % 3]}, "2 labels: 0, 1"),
        (lambda n: {"label": "aA"[n % 2]}, "differ only in case"),
        (lambda n: {"label": n % 2, "label_text": "ab"[n % 2]}, "2 labels: a, b"),
        (lambda n: {"label": f"id {n}"}, "different labels"),
        (lambda n: {"label": "same"}, "1 different labels"),
        (lambda n: {"label": ["a", "b"]}, "a text takes one label"),
        (lambda n: {"label": "word " * 30}, "up to 100 characters"),
    ],
)
def test_labels_are_found_or_refused(graft, tmp_path, base, change, expected):
    data = write_jsonl(
        tmp_path / "r.jsonl", [{"text": f"Case {n}"} | change(n) for n in range(200)]
    )
    keys = [f"model.base={base}", f"data.path={data}", "task=classification", "run.dir=unused"]
    _, out, errors = graft("sft", "--config", SFT_RECIPE, *keys, "data.limit=null", "--dry-run")
    assert expected in out + errors
