"""The API, through the official client."""

import json
import shutil
from itertools import pairwise

import openai
import pytest
import torch

from adapters.manifest import Manifest
from adapters.retrieval.store import build_index
from gpt.model.shape import Shape
from gpt.model.transformer import GPT
from gpt.tokenizer import load_tokenizer
from tests.helpers import save_model
from tests.serving import peft_adapter, serving, status_of

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's /v1/completions

SAID = "Hi 😀你好 end"
HELLO = [{"role": "user", "content": "Hello 🌍"}]
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "parameters": {
            "type": "object",
            "properties": {"city": {"enum": ["東京"]}, "days": {"type": "boolean"}},
            "required": ["city", "days"],
        },
    },
}


@torch.no_grad()
def parrot(tokenizer):
    """After a line break it says `SAID`, whose characters are split between tokens."""
    torch.manual_seed(0)
    model = GPT(Shape(layers=1, width=64, context=256, tied_head=False)).initialise()
    for token, following in pairwise([*tokenizer.encode(f"\n{SAID}"), tokenizer.end_id]):
        model.lm_head.weight[following] = model.model.embed_tokens.weight[token]
    return model


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("api"), load_tokenizer("gpt2")
    base = save_model(parrot(tokenizer), folder / "base", tokenizer)
    peft_adapter(base, folder / "adapters" / "chat", 0, lora_alpha=0.001)
    shutil.copytree(folder / "adapters" / "chat", folder / "adapters" / "rag")
    Manifest("rag").write(folder / "adapters" / "rag")
    (folder / "bees.txt").write_text("Bees make honey from nectar.")
    build_index([str(folder / "bees.txt")], folder / "index", None)
    places = ["--adapters", folder / "adapters", "--index", folder / "index"]
    with serving(base, *places, "--no-page", "--dtype=float32") as server:
        yield server


@pytest.fixture
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


def test_chat_and_completions_whole_and_streamed_keep_emoji_and_cjk(client):
    whole = client.chat.completions.create(model="chat", messages=HELLO)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (SAID, "stop")
    *chunks, last = client.chat.completions.create(
        model="chat", messages=HELLO, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == SAID
    assert [c.choices[0].finish_reason for c in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert last.usage.total_tokens == whole.usage.prompt_tokens + whole.usage.completion_tokens
    assert last.usage.prompt_tokens_details.cached_tokens == whole.usage.prompt_tokens - 1
    assert client.completions.create(model="base", prompt="a\n").choices[0].text == SAID
    pieces = client.completions.create(model="chat", prompt="a\n", stream=True)
    assert "".join(piece.choices[0].text for piece in pieces) == SAID


def test_stop_strings_and_the_length_end_an_answer(client):
    stopped = client.chat.completions.create(model="chat", messages=HELLO, stop="好 e", stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in stopped) == "Hi 😀你"
    (short,) = client.chat.completions.create(model="chat", messages=HELLO, max_tokens=1).choices
    assert (short.message.content, short.finish_reason) == ("Hi", "length")


def test_models_are_listed_auto_names_who_answered_and_metrics_count_them(client, server):
    assert [model.id for model in client.models.list()] == ["auto", "chat", "rag", "base"]
    assert client.models.retrieve("rag").id == "rag"
    counter = 'graft_requests_total{adapter="chat",reason="stop"}'
    before = server.metric(counter)
    reply = client.chat.completions.create(model="auto", messages=HELLO)
    assert (reply.model, reply.routing["fallback"]) == ("chat", True)
    assert server.metric(counter) == before + 1


def test_a_grounded_reply_has_its_sources(client):
    asked = [{"role": "user", "content": "What do bees make?"}]
    (source,) = client.chat.completions.create(model="rag", messages=asked).sources
    assert (source["text"], source["source"]) == ("Bees make honey from nectar.", "bees.txt")
    *_, last = client.chat.completions.create(model="rag", messages=asked, stream=True)
    assert last.sources == [source]
    assert client.chat.completions.create(model="rag", messages=HELLO + asked).unread_messages == 1


def test_a_tool_round_trip(client):
    asking = {"model": "chat", "tools": [WEATHER], "parallel_tool_calls": False, "seed": 0}
    (first,) = client.chat.completions.create(
        **asking, messages=HELLO, tool_choice="required"
    ).choices
    (call,) = first.message.tool_calls
    assert (first.finish_reason, first.message.content) == ("tool_calls", None)
    assert (call.function.name, json.loads(call.function.arguments)["city"]) == ("weather", "東京")
    forced = {"type": "function", "function": {"name": "weather"}}
    with client.chat.completions.stream(
        **asking | {"tools": [WEATHER | {"function": WEATHER["function"] | {"strict": True}}]},
        messages=HELLO,
        tool_choice=forced,
    ) as stream:
        (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
    assert streamed.function.arguments == call.function.arguments
    result = {"role": "tool", "tool_call_id": call.id, "content": "sunny"}
    (second,) = client.chat.completions.create(
        **asking, messages=[*HELLO, first.message, result]
    ).choices
    assert (second.message.content, second.message.tool_calls) == (SAID, None)


@pytest.mark.parametrize(
    ("changes", "status", "message"),
    [
        ({"model": "../base"}, 404, "there is no model"),
        ({"messages": [{"role": "user", "content": "word " * 300}]}, 400, "at most 256"),
        (
            {"model": "base", "messages": [{"role": "user", "content": "a " * 300}]},
            400,
            "at most 256",
        ),
        ({"messages": [{"role": "user", "content": "a" * 2_000_000}]}, 400, "characters"),
        ({"messages": [{"role": "user", "content": " "}]}, 400, "is empty"),
        ({"messages": [{"role": "user"}]}, 400, "each needs a role"),
        ({"messages": [{"role": "system", "content": "a"}]}, 400, "no message from the user"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "not text"),
        ({"max_tokens": 10**6}, 400, "up to 4,096"),
        ({"max_tokens": 0}, 400, "at least 1"),
        ({"temperature": "hot"}, 400, "temperature"),
        ({"n": 2}, 400, "n: "),
        ({"response_format": {"type": "json_object"}}, 400, "response_format"),
        ({"tool_choice": "required"}, 400, "not among the tools"),
        ({"tools": [{"function": {"name": "f", "parameters": {"not": 3}}}]}, 400, "schema"),
        ({"tools": [{"function": {"name": "f", "parameters": {"properties": 3}}}]}, 400, "schema"),
    ],
)
def test_a_bad_request_gets_openais_error(client, changes, status, message):
    with pytest.raises(openai.APIStatusError) as refused:
        client.chat.completions.create(**{"model": "chat", "messages": HELLO} | changes)
    assert refused.value.status_code == status
    assert message in refused.value.body["message"]


def test_half_an_emoji_in_a_call_is_no_server_error(client):
    call = {"function": {"name": "f", "arguments": '{"a": "\\ud83d"}'}}
    messages = [
        *HELLO,
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "1"},
    ]
    assert (
        client.chat.completions.create(model="chat", messages=messages).choices[0].message.content
        == SAID
    )


def test_other_names_other_sites_and_large_bodies_are_refused(server):
    chat, body = f"{server.url}/v1/chat/completions", json.dumps({"messages": HELLO}).encode()
    assert status_of(chat, body) == 200
    assert status_of(chat, body, Host="rebound.test") == 403
    assert status_of(chat, body, Origin="http://elsewhere.test") == 403
    assert status_of(chat, b"", **{"Content-Length": str(10**9)}) == 413
    assert status_of(f"{server.url}/v1/embeddings", body) == 404


def test_callers_who_name_themselves_differently_share_no_prefixes(client):
    callers = [
        {},
        {"user": "a"},
        {"user": "b"},
        {"cache_salt": "a"},
        {"user": "a", "cache_salt": "b"},
    ]

    def cached(caller):
        prompt = "A secret that is long enough to be kept. " * 4
        reply = client.completions.create(
            model="base", prompt=prompt, max_tokens=1, extra_body=caller
        )
        return reply.usage.prompt_tokens_details.cached_tokens

    assert [cached(caller) for caller in callers] == [0] * len(callers)
    assert all(cached(caller) > 30 for caller in callers)
