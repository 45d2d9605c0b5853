"""The page's tabs, kept in step with the adapters that are served."""

import html
import os
from collections.abc import AsyncIterator
from contextlib import aclosing
from importlib.resources import files
from typing import Any

import gradio as gr
from fastapi import FastAPI

from adapters.answering.catalog import AUTO
from gpt.errors import GraftError
from serve.hot_swap import AdapterWatcher
from serve.page import views
from serve.page.answering import Turn, side_by_side
from serve.page.chat import ChatTab
from serve.page.controls import QUIET, shown_errors
from serve.worker import MAX_WAITING, Worker

NOTE = "One base model; pick the adapter that answers, or let Auto choose."
MAX_COMPARED = 8
REFRESH_SECONDS = 2
THEME = gr.themes.Soft(
    primary_hue="emerald", font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"]
)


class CompareTab:
    def __init__(self, chat: ChatTab) -> None:
        self.chat, names = chat, chat.watcher.catalog.names[1:]
        self.chosen = gr.CheckboxGroup(names, value=names[:3], label="Adapters to compare")
        self.text = gr.Textbox(label="Prompt for all", lines=3, max_lines=12)
        with gr.Row():
            start, stop = gr.Button("Ask all", variant="primary"), gr.Button("Stop all")
        comparing = start.click(
            self._compare,
            {self.chosen, self.text, chat.document.index, *chat.sampling.inputs},
            gr.HTML(elem_id="comparison"),
            concurrency_limit=max(1, chat.worker.engine.slots // 2),
            show_progress="hidden",
        )
        stop.click(None, cancels=comparing)

    async def _compare(self, given: dict[Any, Any], request: gr.Request) -> AsyncIterator[str]:
        turns = [Turn(given[self.text] or "", name) for name in given[self.chosen]]
        with shown_errors():
            if not 0 < len(turns) <= MAX_COMPARED:
                raise GraftError(f"pick from 1 to {MAX_COMPARED} adapters")
        visit = self.chat.visit(given, request)
        answers = [visit.answer(turn, turn.name) for turn in turns]
        running = side_by_side(answers, lambda i, error: turns[i].remarks.append(str(error)))
        async with aclosing(running) as changes:
            async for _ in changes:
                yield views.comparison(turns)


def build_page(watcher: AdapterWatcher, worker: Worker, note: str) -> gr.Blocks:
    with gr.Blocks(title="Graft", analytics_enabled=False) as page:
        gr.HTML(f"<h1>Graft</h1><p>{html.escape(note or NOTE)}</p>")
        with gr.Tab("Chat"):
            chat = ChatTab(watcher, worker)
        with gr.Tab("Compare"):
            compare = CompareTab(chat)
        with gr.Tab("Adapters"):
            cards = gr.HTML(elem_id="cards")
        version = gr.State(-1)

        def refresh(seen: int, picked: str, chosen: list[str]) -> Any:
            if (catalog := watcher.catalog).version == seen:
                return gr.skip()
            names = catalog.names
            lost: dict[str, Any] = {} if picked in names else {"value": AUTO}
            kept = [name for name in chosen if name in names]
            picker = gr.update(choices=names, **lost)
            ticks = gr.update(choices=names[1:], value=kept)
            return catalog.version, picker, ticks, views.cards(catalog)

        gr.on(
            [page.load, gr.Timer(REFRESH_SECONDS).tick],
            refresh,
            [version, chat.picker, compare.chosen],
            [version, chat.picker, compare.chosen, cards],
            **QUIET,
        )
        page.load(chat.show_controls, chat.picker, chat.controls, **QUIET)
    return page.queue(max_size=MAX_WAITING, api_open=False)


def mount_page(app: FastAPI, watcher: AdapterWatcher, worker: Worker, note: str) -> None:
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
    gr.mount_gradio_app(
        app,
        build_page(watcher, worker, note),
        "/",
        theme=THEME,
        css=files(__package__).joinpath("style.css").read_text(),
        footer_links=[],
        show_error=False,
        max_file_size=1,
        ssr_mode=False,
        mcp_server=False,
        enable_monitoring=False,
    )
