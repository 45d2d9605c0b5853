"""The served page, in Chromium."""

import os
import re
import shutil
import subprocess
import time
import urllib.error
import urllib.request
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.helpers import GRAFT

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
expect.set_options(timeout=60_000)


def status_of(url, data=None, **headers):
    try:
        return urllib.request.urlopen(urllib.request.Request(url, data, headers)).status
    except urllib.error.HTTPError as error:
        return error.code


@contextmanager
def serving(*arguments, **environment):
    command = [GRAFT, "serve", *arguments, "--port=0"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=os.environ | environment
    ) as process:
        try:
            url = next(line.split()[-1] for line in process.stdout if line.startswith("serving"))
            assert status_of(f"{url}/health") == 200
            yield url
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def url(demo):
    with serving(demo[0] / "base", "--adapters", demo[0] / "adapters") as url:
        yield url


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def visit(browser, url):
    """Opens the page as a new visitor, for whom every other address is closed."""
    contexts = []

    def open_page():
        contexts.append(browser.new_context())
        contexts[-1].route(lambda address: not address.startswith(url), lambda route: route.abort())
        page = contexts[-1].new_page()
        page.goto(url)
        return page

    yield open_page
    for context in contexts:
        context.close()


def fill_in(page, adapter, boxes):
    page.get_by_label("Adapter", exact=True).click()
    page.get_by_role("option", name=adapter).click()
    for label, text in boxes.items():
        page.get_by_label(label, exact=True).fill(text)


def send(page):
    page.get_by_role("button", name="Send").click()


def expect_answer(page, adapter, answer):
    expect(page.locator("#status")).to_contain_text(re.compile(f"{adapter} ·.*finished"))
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
    page, markup = visit(), "<style>*{display:none}</style><img src=x> **b** ![](y)"
    fill_in(page, "instruction", {"Message": markup})
    send(page)
    expect(page.get_by_test_id("user")).to_have_text(markup)
    expect(page.locator("#status")).to_contain_text(re.compile("finished|out of tokens"))
    assert page.locator("#chat .message :is(style, img, strong)").count() == 0
    page.get_by_label("Message", exact=True).fill("word " * 100)
    send(page)
    expect(page.get_by_text("reads at most 160")).to_be_visible()


def test_files_other_host_names_and_large_bodies_are_refused(url):
    assert status_of(f"{url}/gradio_api/file={__file__}") == 403
    assert status_of(f"{url}/gradio_api/upload", b"x") == 403
    assert status_of(url, Host="rebound.test") == 403
    assert status_of(f"{url}/gradio_api/queue/join", b"", **{"Content-Length": str(10**9)}) == 413


def test_another_address_needs_a_key_which_then_guards_the_page(graft, base):
    assert "GRAFT_KEY" in graft("serve", base, "--host=0.0.0.0")[2]
    with serving(base, GRAFT_KEY="sesame") as url:
        assert status_of(f"{url}/config") == 401
        assert status_of(f"{url}/login", b"username=me&password=wrong") == 400
        assert status_of(f"{url}/login", b"username=me&password=sesame") == 200
