"""The served page, in Chromium."""

import base64
import re
import shutil
import time

import pytest
from playwright.sync_api import expect

from adapters.manifest import Manifest
from adapters.retrieval.store import build_index
from adapters.tasks import Message
from serve.page import views
from serve.page.answering import Turn
from tests.serving import serving, status_of

pytestmark = pytest.mark.slow

EXCHANGES = {
    "instruction": ({"Message": "What is the opposite of hot?"}, "That is cold."),
    "summarization": (
        {"Text to summarize": "Eva: Hey. I want milk.\nWaiter: Sure."},
        "Eva orders milk.",
    ),
    "qa": (
        {"Passage": "Ben lives in Oslo, has a cat and drinks milk.", "Question": "Which city?"},
        "Oslo",
    ),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, demo):
    folder = tmp_path_factory.mktemp("page")
    shutil.copytree(demo[0] / "adapters", folder / "adapters")
    (folder / "bees.txt").write_text("Bees make honey.")
    build_index([str(folder / "bees.txt")], folder / "index", None)
    return folder


@pytest.fixture(scope="module")
def url(demo, folder):
    places = ["--adapters", folder / "adapters", "--index", folder / "index"]
    with serving(demo[0] / "base", *places) as server:
        yield server.url


@pytest.fixture
def visit(browser, url):
    """Opens the page as a new visitor, for whom every other address is closed."""
    contexts = []

    def open_page():
        contexts.append(browser.new_context())
        contexts[-1].route(lambda address: not address.startswith(url), lambda route: route.abort())
        page = contexts[-1].new_page()
        page.goto(url)
        expect(page.get_by_role("button", name="What is the opposite")).to_be_visible()
        return page

    yield open_page
    for context in contexts:
        context.close()


def fill_in(page, adapter, boxes):
    page.get_by_label("Adapter", exact=True).click()
    page.get_by_role("option", name=adapter, exact=True).click()
    expect(page.get_by_role("button", name="Ada: Hello")).to_have_count(
        int(adapter == "summarization")
    )
    for label, text in boxes.items():
        page.get_by_label(label, exact=True).fill(text)


def send(page):
    page.get_by_role("button", name="Send").click()


def expect_answer(page, adapter, answer):
    expect(page.locator("#status p").first).to_contain_text(re.compile(f"^{adapter} .*finished"))
    expect(page.get_by_test_id("bot").last).to_have_text(answer)


def test_each_adapter_in_turn_gives_its_own_answer(visit):
    page = visit()
    for adapter, (boxes, answer) in EXCHANGES.items():
        fill_in(page, adapter, boxes)
        send(page)
        expect_answer(page, adapter, answer)


def test_visitors_who_choose_differently_at_once_are_each_served_and_stop_stops(visit):
    rambler, *pages = (visit() for _ in range(3))
    fill_in(rambler, "base", {"Text to continue": "The function"})
    rambler.get_by_text("Sampling").click()
    rambler.get_by_label("number input for Most new tokens").fill("2048")
    rambler.get_by_label("number input for Temperature").fill("0")
    for page, adapter in zip(pages, ("qa", "summarization"), strict=True):
        fill_in(page, adapter, EXCHANGES[adapter][0])
    for page in (rambler, *pages):
        send(page)
    expect(rambler.locator("#status")).to_contain_text("base ·")
    rambler.get_by_role("button", name="Stop").click()
    for page, adapter in zip(pages, ("qa", "summarization"), strict=True):
        expect_answer(page, adapter, EXCHANGES[adapter][1])
    time.sleep(1)
    stopped_at = rambler.locator("#status").inner_text()
    time.sleep(1)
    assert rambler.locator("#status").inner_text() == stopped_at


def test_markup_stays_text_and_a_long_prompt_is_refused_not_cut(visit):
    page, markup = visit(), "<style>*{display:none}</style><img src=x> **b** ![](y) ${1+1}"
    fill_in(page, "instruction", {"Message": markup})
    send(page)
    expect(page.get_by_test_id("user")).to_have_text(markup)
    expect(page.locator("#status")).to_contain_text(re.compile("finished|out of tokens"))
    assert page.locator("#chat .message :is(style, img, strong)").count() == 0
    page.get_by_label("Message", exact=True).fill("word " * 100)
    send(page)
    expect(page.get_by_text("reads at most 160")).to_be_visible()


def test_auto_says_whom_it_chose_and_an_example_fills_the_boxes(visit):
    page = visit()
    for adapter, (boxes, answer) in EXCHANGES.items():
        text = "tl;dr: " * (adapter == "summarization") + " ".join(boxes.values())
        page.get_by_label("Message", exact=True).fill(text)
        send(page)
        expect_answer(page, adapter, answer)
        expect(page.locator("#status")).to_contain_text(re.compile(r"auto: \d+% sure.*tokens/s"))
    fill_in(page, "qa", {})
    page.get_by_role("button", name="Ben lives in Oslo").click()
    expect(page.get_by_label("Question", exact=True)).to_have_value("Which pet?")


def test_one_prompt_goes_through_several_adapters_and_each_has_a_card(visit):
    page = visit()
    page.get_by_role("tab", name="Compare").click()
    page.get_by_label("Prompt for all").fill(
        "Ben lives in Oslo, has a cat and drinks milk. Which city?"
    )
    page.get_by_role("button", name="Ask all").click()
    expect(page.locator("#comparison .card")).to_contain_text(
        ["instruction", "qa", "summarization"]
    )
    expect(page.locator("#comparison .reply").nth(1)).to_have_text("Oslo")
    page.get_by_role("tab", name="Adapters").click()
    expect(page.locator("#cards .card", has_text="qa.jsonl")).to_contain_text("val loss")
    expect(page.locator("#cards svg")).to_have_count(3)


def test_an_adapter_added_later_answers_from_a_document_that_only_its_visitor_sees(visit, folder):
    owner, stranger = visit(), visit()
    shutil.copytree(folder / "adapters" / "qa" / "result", folder / "late")
    Manifest("rag").write(folder / "late")
    (folder / "late").rename(folder / "adapters" / "late")
    for page in (owner, stranger):
        page.get_by_role("tab", name="Adapters").click()
        expect(page.get_by_role("heading", name="late")).to_be_visible()
        page.get_by_role("tab", name="Chat").click()
        fill_in(page, "late", {"Question": "Who makes honey?"})
    content = b"Ann makes <i>honey</i> {{cake}} ${1+1}."
    document = {"name": "<b>mine.txt", "mimeType": "text/plain", "buffer": content}
    owner.locator("input[type=file]").set_input_files(document)
    expect(owner.locator("#document")).to_have_text("<b>mine.txt: 1 passages")
    for page, texts in (
        (owner, [content.decode(), "Bees make honey."]),
        (stranger, ["Bees make honey."]),
    ):
        send(page)
        expect(page.locator(".source p")).to_have_text(texts)
    shutil.rmtree(folder / "adapters" / "late")


def test_each_call_and_result_is_shown_as_text():
    call = 'So <call>{"name": "calculator", "arguments": {"expression": "<b>"}}'
    turn = Turn("Q", steps=[Message("assistant", call), Message("tool", "<i>")], answer="Done.")
    assert views.chat([turn])[1]["content"].split("\n") == [
        "So ",
        "<kbd>calculator {&quot;expression&quot;: &quot;&lt;b&gt;&quot;}</kbd>",
        "<samp>&lt;i&gt;</samp>",
        "Done.",
    ]


def test_no_route_handles_files(url):
    assert status_of(f"{url}/gradio_api/file={__file__}") == 403
    assert status_of(f"{url}/gradio_api/upload", b"x") == 403


def test_another_address_needs_a_key_which_then_guards_everything(graft, base):
    assert "GRAFT_KEY" in graft("serve", base, "--host=0.0.0.0")[2]
    password = f"Basic {base64.b64encode(b'anyone:sesame').decode()}"
    with serving(base, GRAFT_KEY="sesame") as server:
        for path in ("/", "/config", "/v1/models", "/metrics"):
            tried = ("", "Bearer wrong", "Basic ?", "Bearer sesame", password)
            statuses = [status_of(server.url + path, Authorization=given) for given in tried]
            assert statuses == [401, 401, 401, 200, 200]
