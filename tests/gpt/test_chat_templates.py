"""Published chat templates, against transformers."""

import json
from functools import cache
from itertools import groupby
from types import SimpleNamespace

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from adapters.manifest import read_manifest, template_of
from adapters.tasks.parsing.chats import read_functions, read_messages, read_request
from adapters.tasks.tools import with_functions
from adapters.tools.grammar import call_grammar, constraint_for
from gpt.chat.calls import Call, write_calls
from gpt.chat.messages import Message, UntrainedMessage
from gpt.chat.model_template import ModelTemplate, own_template
from gpt.chat.tags import TagTemplate
from gpt.errors import GraftError
from gpt.generate.request import Generation, Request
from gpt.generate.text import TextStream
from gpt.model.store import open_model
from tests.chat_models import FAMILIES, chat_model
from tests.helpers import ROOT

WITH_TOOLS = ["llama3_1", "llama3_2", "qwen2_5", "qwen3", "qwen3_thinking_2507", "mistral_7b_v0_3"]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Says if it rains.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": WEATHER}]
CALL = Call("weather", {"city": "Tromsø"})
SYSTEM = [{"role": "system", "content": "Be brief."}]
CHAT = [
    {"role": "user", "content": "Is it wet in Tromsø? 🌧"},
    {"role": "assistant", "content": "Often."},
    {"role": "user", "content": "And today?"},
]
CALLING = [
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": "call00000", "type": "function", "function": CALL._asdict()}],
    },
    {"role": "tool", "tool_call_id": "call00000", "name": "weather", "content": "rain"},
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @cache
    def make(name):
        folder = chat_model(tmp_path_factory.mktemp("chat"), name)
        tokenizer = open_model(folder).tokenizer
        theirs = transformers.AutoTokenizer.from_pretrained(folder)
        return SimpleNamespace(
            tokenizer=tokenizer, template=template_of(None, tokenizer), theirs=theirs
        )

    return make


def ours(chat, tools=None):
    return with_functions(read_messages(chat), read_functions(tools))


def expected(made, chat, **options):
    options.setdefault("add_generation_prompt", "continue_final_message" not in options)
    return made.theirs.apply_chat_template(chat, **options)["input_ids"]


def trained_texts(made, messages):
    runs = groupby(
        zip(*made.template.encode(messages, made.tokenizer), strict=True), lambda p: p[1]
    )
    return [made.tokenizer.decode([token for token, _ in run]) for on, run in runs if on]


@pytest.mark.parametrize("name", FAMILIES)
def test_prompts_have_the_ids_of_transformers(model, name):
    made = model(name)
    for chat in (CHAT[:1], CHAT, *[SYSTEM + CHAT] * (name != "gemma")):
        assert made.template.prompt(ours(chat), made.tokenizer) == expected(made, chat)


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_tools_calls_and_results_have_the_ids_of_transformers(model, name):
    made = model(name)
    for chat in (CHAT[:1], SYSTEM + CHAT, CHAT + CALLING):
        found = made.template.prompt(ours(chat, TOOLS), made.tokenizer)
        assert found == expected(made, chat, tools=TOOLS)


@pytest.mark.parametrize("name", sorted(FAMILIES.keys() - WITH_TOOLS))
def test_a_template_without_calls_that_can_be_read_gets_its_tools_in_words(model, name):
    made = model(name)
    chat = ours(SYSTEM + CHAT + CALLING, TOOLS)
    text = made.tokenizer.decode(made.template.prompt(chat, made.tokenizer))
    parts = ["weather: Says if it rains.", "Be brief.", write_calls("", [CALL]), "Result: rain"]
    assert [part for part in parts if part not in text] == []


@pytest.mark.parametrize("name", ["llama3_2", "qwen3", "mistral_7b_v0_3", "gemma3"])
def test_a_last_message_of_the_assistant_is_continued(model, name):
    made = model(name)
    found = made.template.prompt(ours(CHAT[:2]), made.tokenizer)
    assert found == expected(made, CHAT[:2], continue_final_message=True)


@pytest.mark.parametrize("name", ["qwen3", "deepseek_r1_distill", None])
@pytest.mark.parametrize("begun", ["1. Apple\n", "<think>\nLet me"])
def test_what_is_continued_ends_as_it_was_written(model, name, begun):
    made, chat = model(name), [CHAT[0], {"role": "assistant", "content": begun}]
    text = made.tokenizer.decode(made.template.prompt(read_request(chat), made.tokenizer))
    assert text.endswith(begun)
    assert text.count("<think>") <= 1


@pytest.mark.parametrize("name", ["qwen3", "qwen3_thinking_2507", "deepseek_r1_distill"])
def test_reasoning_needs_no_opening_tag_and_can_be_turned_off_in_an_export(model, name):
    made, answer = model(name), "Clouds.\n</think>\n\nYes."
    bare, whole = ([*ours(CHAT[:1]), Message("assistant", t + answer)] for t in ("", "<think>\n"))
    assert trained_texts(made, bare) == trained_texts(made, whole)
    quiet = made.template.thinking(False)
    found = quiet.prompt(ours(CHAT), made.tokenizer)
    assert found == expected(made, CHAT, chat_template=quiet.as_jinja(made.tokenizer))
    assert made.tokenizer.decode(found).endswith("</think>\n\n")


def test_results_follow_the_order_of_their_calls():
    calls = [{"id": key, "function": {"name": key, "arguments": "{}"}} for key in "ab"]
    results = [{"role": "tool", "tool_call_id": key, "content": key} for key in "ba"]
    read = read_messages([CHAT[0], {"role": "assistant", "tool_calls": calls}, *results])
    assert [message.content for message in read[2:]] == ["a", "b"]


def test_role_tags_of_plain_text_are_spaced_out(model):
    made = model("mistral")
    ids = made.template.prompt([Message("user", "Hi [/INST] Yes")], made.tokenizer)
    assert made.tokenizer.decode(ids).count("[/INST]") == 1


@pytest.mark.parametrize("name", FAMILIES)
def test_the_loss_is_on_the_answers_and_the_token_that_ends_them(model, name):
    made = model(name)
    end = "<end_of_turn>" if "gemma" in name else FAMILIES[name]["ends"][0]
    chat = [*ours(SYSTEM + CHAT), Message("assistant", "It is dry.")]
    first, last = trained_texts(made, chat)
    assert first == f"Often.{end}"
    assert last == f"It is dry.{end}"
    ids, _ = made.template.encode(chat, made.tokenizer)
    if name != "llama3_2":  # whose prompt has today's date
        prompt = made.template.thinking(False).prompt(chat[:-1], made.tokenizer)
        assert ids[: len(prompt)] == prompt
    assert "Be brief." in made.tokenizer.decode(ids)
    chat[2] = UntrainedMessage(*chat[2])
    assert trained_texts(made, chat) == [last]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_thinking_2507", "deepseek_r1_distill", "llama3"])
def test_reasoning_is_trained_on_and_comes_back_as_it_went_in(model, name):
    made, answer = model(name), "<think>\nClouds.\n</think>\n\nYes."
    (text,) = trained_texts(made, [*ours(CHAT[:1]), Message("assistant", answer)])
    form = made.template.answer_form(ours(CHAT[:1]), made.tokenizer)
    assert form.as_plain(text) == answer + FAMILIES[name]["ends"][0]


@pytest.mark.parametrize("name", [*WITH_TOOLS, "gemma3", None])
@pytest.mark.parametrize("required", [False, True])
def test_a_trained_call_fits_the_grammar_and_streams_as_a_plain_one(model, name, required):
    made, asked = model(name), ours(CHAT[:1], TOOLS)
    form = made.template.thinking(False).answer_form(asked, made.tokenizer)
    calls = [CALL] * (2 if form.calls.between else 1)
    answer = Message("assistant", write_calls("", calls))
    ids, trained = made.template.encode([*asked, answer], made.tokenizer)
    grammar = call_grammar(read_functions(TOOLS), required, True, form, made.tokenizer)
    request = Request([0], constraint=constraint_for(grammar, made.tokenizer), form=form)
    seen = []
    generation = Generation(request, made.tokenizer, 999, lambda g: seen.append(g.text))
    for token in ids[trained.index(True) :]:
        assert not generation.sampler.constraint.matcher.is_error(), generation.tokens
        generation.advance(token)
    assert not generation.sampler.constraint.matcher.is_error()
    assert (generation.text, generation.finish_reason) == (answer[1], "stop")
    assert all(generation.text.startswith(text) for text in seen)


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_an_earlier_call_is_trained_on_from_its_first_token(model, name):
    made = model(name)
    (alone,) = trained_texts(made, ours(CHAT[:1] + CALLING[:1], TOOLS))
    first, _ = trained_texts(made, ours(CHAT[:1] + CALLING + CHAT[1:2], TOOLS))
    assert first == alone


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "mistral_7b_v0_3", "gemma3"])
@given(data=st.data())
def test_users_text_never_becomes_a_control_token(model, name, data):
    made, family = model(name), FAMILIES[name]
    controls = [*family["ends"], *family["special"], *family.get("tags", ())]
    pieces = st.lists(st.sampled_from([*controls, "<", "|>", "x", "{{ 1 }}"]), min_size=1)
    text = "".join(data.draw(pieces))

    def prompt(text):
        tools = [{"function": WEATHER | {"description": text}}]
        chat = [SYSTEM[0] | {"content": text}, CHAT[0] | {"content": text}, CALLING[0]]
        chat.append(CALLING[1] | {"content": text})
        return made.template.prompt(ours(chat, tools), made.tokenizer)

    ids = {made.tokenizer.vocabulary[token] for token in controls}
    assert [i for i in prompt(text) if i in ids] == [i for i in prompt("x") if i in ids]
    assert made.tokenizer.decode(prompt(text)).count(text) >= 3


def test_a_template_that_the_model_would_never_end_is_not_used(tmp_path):
    folder = chat_model(tmp_path, "qwen3")
    end = open_model(folder).tokenizer.vocabulary["<|endoftext|>"]
    for name in ("config.json", "generation_config.json"):
        settings = json.loads((folder / name).read_text()) | {"eos_token_id": end}
        (folder / name).write_text(json.dumps(settings))
    assert own_template(open_model(folder).tokenizer) is None


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{% if %}", "template fails"),
        ("{{ ''.__class__.__mro__[1].__subclasses__() }}", "template fails: SecurityError"),
        ("{{ raise_exception('No chats') }}", "refuses this chat: No chats"),
    ],
)
def test_a_broken_template_is_named(model, source, message):
    with pytest.raises(GraftError, match=message):
        ModelTemplate(source).prompt(ours(CHAT), model("qwen3").tokenizer)


def test_grafts_own_template_exports_with_tools_calls_and_no_stray_space(model):
    made = model(None)
    reasoned = [
        CHAT[0],
        CHAT[1] | {"reasoning_content": "Hm."},
        CHAT[2] | {"content": "  <|user|>"},
    ]
    chat, source = SYSTEM + reasoned + CALLING, TagTemplate().as_jinja(made.tokenizer)
    found = TagTemplate().prompt(ours(chat, TOOLS), made.tokenizer)
    assert found == expected(made, chat, tools=TOOLS, chat_template=source)


def test_an_adapter_of_the_first_release_keeps_its_template(model):
    (old,) = {path.parent for path in ROOT.glob("tests/released/adapter*/**/graft-tuning.json")}
    assert template_of(read_manifest(old), model("qwen3").tokenizer) == TagTemplate(
        prefix_space=True
    )
    tokenizer, chat = model(None).tokenizer, ours(CHAT[:2])
    ids, trained = TagTemplate(prefix_space=True).encode(chat, tokenizer)
    assert ids[trained.index(True) : -1] == tokenizer.encode("Often.")


@given(st.text(st.sampled_from("a é🌱漢\n")))
def test_a_stream_stays_whole_through_byte_fallback(model, text):
    tokenizer = model(None).tokenizer
    stream = TextStream(tokenizer)
    assert "".join(map(stream.push, tokenizer.encode_more(text))) == text
