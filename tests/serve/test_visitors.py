"""What one visitor has sent cannot be told from another's answers, in Chromium."""

import json

import pytest
from playwright.sync_api import expect

from tests.helpers import random_model, save_model
from tests.serving import serving, status_of, wait_until

pytestmark = pytest.mark.slow

SECRET = "A secret that is long enough to be kept"


def test_the_prefix_cache_keeps_visitors_apart_from_each_other_and_from_the_api(tmp_path, browser):
    with serving(save_model(random_model(context=1024), tmp_path / "base")) as server:

        def tokens(kind):
            return server.metric(f'graft_tokens_total{{adapter="base",kind="{kind}"}}')

        def reused_by(action):
            reused, answered = tokens("reused"), tokens("completion")
            action()
            wait_until(lambda: tokens("completion") > answered)
            return tokens("reused") - reused

        def visit():
            page = browser.new_context().new_page()
            page.goto(server.url)
            page.get_by_role("tab", name="Adapters").click()
            expect(page.get_by_role("heading", name="base")).to_be_visible()
            return page

        def chat(page):
            page.get_by_role("tab", name="Chat").click()
            page.get_by_label("Message", exact=True).fill(SECRET)
            page.get_by_role("button", name="Send").click()

        def compare(page):
            page.get_by_role("tab", name="Compare").click()
            page.get_by_label("Prompt for all").fill(SECRET)
            page.get_by_role("button", name="Ask all").click()

        owner, stranger = visit(), visit()
        body = json.dumps({"model": "base", "prompt": SECRET, "max_tokens": 1}).encode()
        assert reused_by(lambda: chat(owner)) == 0
        assert reused_by(lambda: compare(stranger)) == 0
        assert reused_by(lambda: status_of(f"{server.url}/v1/completions", body)) == 0
        assert reused_by(lambda: compare(owner)) == len(SECRET) - 1
        assert reused_by(lambda: chat(stranger)) == len(SECRET) - 1
