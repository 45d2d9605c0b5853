import json
from dataclasses import replace
from fractions import Fraction

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from adapters.answering.assistant import Assistant
from adapters.answering.exchange import MAX_ROUNDS, Exchange, with_installed_tools
from adapters.manifest import Manifest
from adapters.tasks import Message, Query, Sampling, load_task
from adapters.tools import Call
from adapters.tools.base import run_call
from adapters.tools.grammar import call_grammar, constraint_for
from adapters.tuning.examples import ExampleReader
from gpt.chat.calls import read_calls, write_calls
from gpt.chat.tags import TagTemplate
from gpt.chat.template import AnswerForm
from gpt.tokenizer import load_tokenizer
from tests.helpers import ASCII, random_model, real_data, save_model, write_jsonl

TOOLS = load_task("tools")
ADD = {"name": "add", "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}}}


def calculate(expression):
    return run_call(Call("calculator", {"expression": expression}), None)


@pytest.fixture(scope="module")
def assistant(tmp_path_factory):
    folder = save_model(
        random_model(context=2048, tied_head=False), tmp_path_factory.mktemp("m") / "m"
    )
    Manifest("tools").write(folder)
    return Assistant(folder, "float32")


@pytest.fixture(scope="module")
def bfcl():
    answers = str(real_data("bfcl_simple_answers.jsonl"))
    return list(ExampleReader(TOOLS, [str(real_data("bfcl_simple.jsonl"))], answers=answers))


@pytest.mark.parametrize(
    ("expression", "result"),
    [
        ("0.1 + 0.2", "0.3"),
        ("$1,200 * (3 - 1) / -4", "-600"),
        ("2^64", "18446744073709551616"),
        ("1/3", "0.333333333333"),
        ("1/0", "error: that is undefined"),
        ("9**9**9**9", "error: that is undefined"),
        ("1e999999999", "error: that is undefined"),
        ("__import__('os').getpid()", "error: use numbers"),
        ("'a' * 9", "error: use numbers"),
        ("(" * 150 + "1", "error: use numbers"),
        ("1+" * 200, "error: an expression has up to"),
    ],
)
def test_the_calculator_does_arithmetic_and_nothing_else(expression, result):
    assert calculate(expression)[: len(result) if "error" in result else None] == result


@given(*[st.integers(-(10**6), 10**6)] * 3, st.integers(1, 999))
def test_the_calculator_agrees_with_fractions(a, b, c, d):
    exact = a + Fraction(b * c, d)
    assert float(calculate(f"{a} + {b} * ({c}) / {d}")) == pytest.approx(float(exact), rel=1e-11)


@given(
    st.text().filter(lambda t: "<call>" not in t),
    st.lists(st.tuples(st.text(), st.text()), max_size=3),
)
def test_calls_are_read_as_they_were_written(text, pairs):
    calls = [Call(name, {"x": f"{value}<call>"}) for name, value in pairs]
    assert read_calls(write_calls(text, calls)) == (text, calls)


def test_openai_and_sharegpt_chats_give_one_example_with_no_loss_on_results(tmp_path):
    call = {"name": "add", "arguments": '{"a": 1}'}
    openai = [
        {"role": "user", "content": "Add."},
        {"role": "assistant", "content": None, "tool_calls": [{"id": "1", "function": call}]},
        {"role": "tool", "tool_call_id": "1", "content": "RESULT"},
        {"role": "assistant", "content": "Two."},
    ]
    roles = ("human", "function_call", "observation", "gpt")
    values = ("Add.", json.dumps(call | {"arguments": {"a": 1}}), "RESULT", "Two.")
    sharegpt = [{"from": role, "value": value} for role, value in zip(roles, values, strict=True)]
    records = [
        {"messages": openai, "tools": [{"type": "function", "function": ADD}]},
        {"conversations": sharegpt, "tools": json.dumps([ADD])},
    ]
    first, second = ExampleReader(TOOLS, [str(write_jsonl(tmp_path / "a.jsonl", records))])
    assert first == second
    right = write_calls("", [Call("add", {"a": 1})])
    assert (first.query.steps, set(TOOLS.score_example(right, first).values())) == ([], {100})
    ids, spoken = TagTemplate().encode([*first.prompt, Message("assistant", "Two.")], ASCII)
    trained = ASCII.decode([token for token, flag in zip(ids, spoken, strict=True) if flag])
    assert trained == '<call>{"name": "add", "arguments": {"a": 1}}<|endoftext|>Two.<|endoftext|>'


def test_gsm8k_steps_become_calls_whose_results_the_calculator_gives():
    examples = list(ExampleReader(TOOLS, [str(real_data("gsm8k_test.jsonl"))]))
    steps = [
        (read_calls(said.content)[1][0], result.content)
        for example in examples
        for said, result in zip(example.prompt[2::2], example.prompt[3::2], strict=True)
    ]
    agreeing = [calculate(call.arguments["expression"]) == result for call, result in steps]
    assert len(steps) > 1000
    assert sum(agreeing) / len(steps) > 0.9  # the rest are spelt "16.00" or ".5"
    assert all(TOOLS.score_example(e.answers[0], e) == {"accuracy": 100} for e in examples)


def test_every_bfcl_schema_can_be_enforced_and_its_key_scores_full_marks(bfcl):
    tokenizer = load_tokenizer("gpt2")
    for example in bfcl:
        constraint_for(
            call_grammar(example.query.functions, False, True, AnswerForm(), tokenizer), tokenizer
        )
    scores = [TOOLS.score_example(example.answers[0], example) for example in bfcl]
    assert sum(score["argument_accuracy"] for score in scores) / len(bfcl) > 97
    wrong = write_calls("", [Call("calculate_triangle_area", {"base": 10, "height": "5"})])
    assert list(TOOLS.score_example(wrong, bfcl[0]).values()) == [100, 0, 0]


def test_every_call_that_a_random_model_finishes_fits_its_schema(assistant, bfcl):
    chosen = [example for example in bfcl[::8] if example.prompt[0].content.isascii()]
    requests = [
        Exchange(
            assistant.engine,
            assistant.base,
            replace(example.query, inputs={"text": "Go."}, must_call=True),
            Sampling(250, temperature=3, top_p=1, seed=0),
        ).request()
        for example in chosen
    ]
    finished = 0
    for example, answer in zip(chosen, assistant.engine.complete(requests), strict=True):
        assert answer.finish_reason != "error"
        if answer.finish_reason == "stop":
            (call,), (function,) = read_calls(answer.text)[1], example.query.functions
            assert call.name == function.name
            jsonschema.validate(call.arguments, function.parameters)
            finished += 1
    assert finished > 10


def test_the_loop_of_calls_is_bounded_and_runs_only_what_was_offered(assistant):
    query = with_installed_tools(Query({"text": "Count."}), assistant.base)
    exchange = Exchange(assistant.engine, assistant.base, query, Sampling())
    assert not exchange.run_tools(write_calls("", [Call("search", {"query": "no index"})]))
    while exchange.run_tools(write_calls("So ", [Call("calculator", {"expression": "6*7"})])):
        assert ASCII.decode(exchange.request().prompt).endswith("<|tool|>\n42\n<|assistant|>\n")
    assert exchange.rounds == MAX_ROUNDS
