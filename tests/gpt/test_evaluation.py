import gzip
import json
import math

import pytest
import torch
import transformers

from adapters.evaluation.benchmarks import BENCHMARKS
from adapters.evaluation.perplexity import documents, perplexity
from gpt.errors import GraftError
from gpt.generate.weights import compact_weights
from gpt.model.loss import log_probabilities
from gpt.model.store import open_model
from tests.helpers import ASCII, random_model, real_data, write_jsonl


def scorer(name):
    benchmark = BENCHMARKS[name]
    return lambda model, tokenizer, *data: benchmark.score(
        model, tokenizer, benchmark.questions(*data)
    )


lambada, multiple_choice = scorer("lambada"), scorer("multiple-choice")


@pytest.fixture(scope="module")
def gpt2():
    stored = open_model("openai-community/gpt2")
    return stored.load(), stored.tokenizer


@pytest.fixture(scope="module")
def in_transformers():
    """An ending's log-probability, and whether it is the greedy one, a text at a time."""
    model = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")

    @torch.no_grad()
    def score(start, ending):
        ids, given = torch.tensor(tokenizer.encode(start + ending)), len(tokenizer.encode(start))
        chances = model(ids[None]).logits[0, given - 1 : -1].log_softmax(1)
        return chances.gather(1, ids[given:, None]).sum().item(), torch.equal(
            chances.argmax(1), ids[given:]
        )

    return score


def first_records(name, count):
    with gzip.open(real_data(name), "rt") as lines:
        return [json.loads(next(lines)) for _ in range(count)]


@pytest.mark.slow
def test_lambada_agrees_with_transformers(gpt2, in_transformers):
    texts = (record["text"].rsplit(" ", 1) for record in first_records("lambada_test.jsonl.gz", 8))
    chances, hits = zip(*(in_transformers(start, f" {word}") for start, word in texts), strict=True)
    ours = lambada(*gpt2, str(real_data("lambada_test.jsonl.gz")), 8)
    assert ours["accuracy"] == 100 * sum(hits) / 8 > 0
    assert ours["perplexity"] == pytest.approx(math.exp(-sum(chances) / 8), rel=1e-3)


@pytest.mark.slow
def test_hellaswag_picks_the_choices_of_transformers(tmp_path, gpt2, in_transformers):
    records = first_records("hellaswag_val.jsonl.gz", 6)
    for record in records:
        chances = [
            in_transformers(record["query"], f" {choice}")[0] / len(choice)
            for choice in record["choices"]
        ]
        record["gold"] = chances.index(max(chances))
    assert (
        multiple_choice(*gpt2, str(write_jsonl(tmp_path / "a.jsonl", records)), None)["accuracy"]
        == 100
    )


def test_hellaswag_as_the_hub_has_it_scores_like_its_prepared_form(tmp_path):
    model, endings = random_model(), ["[step] cut it.", "waits [title] Go", "x"]
    for gold in range(3):
        raw = {
            "activity_label": "Cook",
            "ctx_a": "A cook.",
            "ctx_b": "he",
            "endings": endings,
            "label": str(gold),
        }
        prepared = {
            "query": "Cook: A cook. He",
            "choices": [" cut it.", "waits. Go", "x"],
            "gold": gold,
        }
        first, second = (
            multiple_choice(model, ASCII, str(write_jsonl(tmp_path / "a.jsonl", [r])), None)
            for r in (raw, prepared)
        )
        assert first == second


TEXTS = ["a long way round", "no", "over the hill"]


@pytest.mark.parametrize(
    "choices",
    [
        dict(zip("ABC", TEXTS, strict=True)),
        {"text": TEXTS, "label": list("ABC")},
        json.dumps({"label": list("ABC"), "text": TEXTS}),
        [{"label": label, "text": text} for label, text in zip("ABC", TEXTS, strict=True)],
    ],
)
def test_a_choices_object_scores_as_the_list_of_its_texts(tmp_path, choices):
    def score(choices, gold):
        path = write_jsonl(
            tmp_path / "a.jsonl", [{"query": "Go", "choices": choices, "gold": gold}]
        )
        return multiple_choice(random_model(), ASCII, str(path), None)

    for gold, label in enumerate("ABC"):
        assert score(choices, gold) == score(choices, label) == score(TEXTS, gold)
    with pytest.raises(GraftError, match="position or a label"):
        score({"1": "x", "2": "y"}, 1)


def test_a_comparison_has_the_base_and_each_adapter_beside_the_reference(graft, demo):
    runs = demo[0] / "adapters"
    command = [
        "eval",
        demo[0] / "base",
        "--task=qa",
        "--data",
        runs / "qa" / "test.jsonl",
        "--limit=10",
    ]
    command += ["--adapter", runs / "qa", "--adapter", runs / "instruction"]
    scores = json.loads(graft(*command, "--json")[1])
    assert list(scores) == ["base", "qa", "instruction"]
    assert scores["qa"]["f1"] > 70 > scores["instruction"]["f1"]
    assert scores["qa"]["loss"] < scores["base"]["loss"]
    assert graft(*command)[1].count("\nreference ") == 3


@torch.no_grad()
def test_perplexity_is_over_windows_of_the_size_asked_for(tmp_path):
    model, path = random_model(), tmp_path / "text.txt"
    path.write_text("The rain in Spain stays mainly in the plain.")
    windows = torch.tensor(ASCII.encode(path.read_text())).unfold(0, 9, 8)[:3]
    expected = (model(windows[:, :-1], windows[:, 1:]) / 24).exp().item()
    assert perplexity(model, ASCII, documents(str(path)), 3, 8)["perplexity"] == pytest.approx(
        expected, 1e-4
    )
    with pytest.raises(GraftError, match="window is longer"):
        perplexity(model, ASCII, documents(str(path)), 3, model.shape.context + 1)


@pytest.mark.slow
def test_by_default_gpt2_scores_as_in_float32_wherever_bf16_is_native(graft, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    command = ["eval", "openai-community/gpt2", "--task=lambada", "--limit=12", "--json"]
    command += ["--data", real_data("lambada_test.jsonl.gz")]
    default, exact = (json.loads(graft(*command, *more)[1]) for more in ([], ["--dtype=float32"]))
    assert default == exact


@pytest.mark.parametrize("width", [32, 256])
@torch.no_grad()
def test_logits_far_from_zero_are_not_rounded_for_sampling_or_validation(width):
    model = random_model(width=width, tied_head=False, norm="layer")
    model.model.norm.bias[0], model.lm_head.weight[:, 0] = 100, -1  # as in GPT-2
    tokens = torch.randint(90, (1, 20))
    hidden = model.bfloat16().hidden_states(tokens)[0].double()
    exact = hidden @ model.lm_head.weight.double().T
    expected = torch.nn.functional.cross_entropy(exact, tokens[0], reduction="sum")
    assert model(tokens, tokens).item() == pytest.approx(expected.item(), abs=0.01)
    compact_weights(model, int8=False)
    torch.testing.assert_close(model(tokens)[0].double(), exact, atol=1e-3, rtol=0)


def test_of_tokens_that_tie_only_the_one_that_greedy_decoding_takes_is_a_hit():
    logits = torch.tensor([[1.0, 3.0, 3.0]] * 2)
    assert log_probabilities(torch.clone, 3, logits, torch.tensor([1, 2]))[1].tolist() == [
        True,
        False,
    ]


def test_choices_as_pandas_writes_them_score_as_those_in_json(tmp_path):
    model, table = random_model(), tmp_path / "a.csv"
    for gold in (0, 1):
        table.write_text(f"query,choices,gold\nA pet:,\"['cat', 'dog']\",{gold}.0\n")
        record = {"query": "A pet:", "choices": ["cat", "dog"], "gold": gold}
        paths = table, write_jsonl(tmp_path / "a.jsonl", [record])
        found, wanted = (multiple_choice(model, ASCII, str(path), None) for path in paths)
        assert found == wanted


@pytest.mark.parametrize("wrong", [{"gold": 0.7}, {"query": None}])
def test_a_question_is_not_made_of_what_is_none(tmp_path, wrong):
    record = {"query": "A pet:", "choices": ["cat", "dog"], "gold": 0} | wrong
    with pytest.raises(GraftError, match="line 1: expected query, choices and gold"):
        multiple_choice(random_model(), ASCII, str(write_jsonl(tmp_path / "a.jsonl", [record])), 1)


def test_space_after_a_passage_is_not_its_last_word(tmp_path):
    def scores(end):
        path = write_jsonl(tmp_path / "a.jsonl", [{"text": f"the cat sat{end}"}])
        return lambada(random_model(), ASCII, str(path), None)

    assert scores(" ") == scores("\n") == scores("")
