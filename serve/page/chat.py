"""The chat tab: pick an adapter or Auto, fill in its task's boxes, and read the answer."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

import gradio as gr

from adapters.answering.catalog import AUTO
from adapters.tasks import Input, Sampling, load_task, task_names
from gpt.errors import GraftError
from serve.hot_swap import AdapterWatcher
from serve.page import views
from serve.page.answering import Turn, Visit
from serve.page.controls import QUIET, DocumentPicker, SamplingPanel, shown_errors
from serve.worker import Worker

SAMPLE_BUTTONS, SAMPLE_CHARS = 3, 44
ANY_TEXT = (Input("text", "Message", lines=1),)


def _most_inputs() -> int:
    """Over all installed tasks, since an adapter for any of them may be added later."""
    counts = [1]
    for name in task_names():
        with suppress(GraftError):
            counts.append(len(load_task(name).inputs))
    return max(counts)


def _joined(inputs: Mapping[str, str]) -> str:
    return "\n\n".join(filter(None, inputs.values()))


class ChatTab:
    def __init__(self, watcher: AdapterWatcher, worker: Worker) -> None:
        self.watcher, self.worker = watcher, worker
        self.turns = gr.State([])
        self.picker = gr.Dropdown(
            watcher.catalog.names, value=AUTO, label="Adapter", filterable=False
        )
        self.chat = gr.Chatbot(
            elem_id="chat",
            show_label=False,
            height=320,
            render_markdown=False,
            allow_tags=False,
            latex_delimiters=[],
            buttons=[],
        )
        self.status = gr.HTML(elem_id="status")
        self.boxes = [gr.Textbox(visible=False) for _ in range(_most_inputs() - 1)]
        self.boxes.append(gr.Textbox(label=ANY_TEXT[0].label, max_lines=12))
        with gr.Row():
            send, stop = gr.Button("Send", variant="primary"), gr.Button("Stop")
        with gr.Row():
            self.buttons = [gr.Button(size="sm", visible=False) for _ in range(SAMPLE_BUTTONS)]
        self.document, self.sampling = DocumentPicker(), SamplingPanel()
        self.controls = [*self.boxes, *self.buttons, *self.sampling.inputs, self.document.area]

        self.picker.change(self.show_controls, self.picker, self.controls, **QUIET)
        for number, button in enumerate(self.buttons):
            button.click(partial(self._fill_in, number), self.picker, self.boxes, **QUIET)
        answering = gr.on(
            [send.click, self.boxes[-1].submit],
            self._answer,
            {self.turns, self.picker, self.document.index, *self.boxes, *self.sampling.inputs},
            [self.turns, self.chat, self.status, self.boxes[-1]],
            concurrency_limit=worker.engine.slots,
            show_progress="hidden",
        )
        stop.click(None, cancels=answering)
        self.chat.clear(lambda: ([], ""), None, [self.turns, self.status], cancels=answering)

    def _inputs(self, name: str) -> Sequence[Input]:
        served = self.watcher.catalog.models.get(name)
        return served.inputs if served else ANY_TEXT

    def _samples(self, name: str) -> list[Mapping[str, str]]:
        """Auto offers one of each adapter's, as a single text."""
        if name in self.watcher.catalog.models:
            return self.watcher.samples(name)
        firsts = (self.watcher.samples(other)[:1] for other in self.watcher.catalog.names[1:])
        return [{"text": _joined(sample)} for first in firsts for sample in first]

    def show_controls(self, name: str) -> dict[Any, Any]:
        """Boxes fill from the last, so the main one stays put."""
        models, inputs = self.watcher.catalog.models, self._inputs(name)
        shown: dict[Any, Any] = {part: {"visible": False} for part in (*self.boxes, *self.buttons)}
        for box, wanted in zip(self.boxes[-len(inputs) :], inputs, strict=True):
            shown[box] = {"visible": True, "label": wanted.label, "lines": wanted.lines}
        for button, sample in zip(self.buttons, self._samples(name), strict=False):
            label = " ".join(_joined(sample).split())
            short = label if len(label) <= SAMPLE_CHARS else f"{label[:SAMPLE_CHARS]}…"
            shown[button] = {"visible": True, "value": short}
        tasks = (served.task for other, served in models.items() if name in (other, AUTO))
        searches = any(task and (task.uses_search or task.uses_tools) for task in tasks)
        shown[self.document.area] = {"visible": searches}
        sampling = models[name].sampling if name in models else Sampling()
        updates = {part: gr.update(**how) for part, how in shown.items()}
        return updates | self.sampling.show(sampling)

    def _fill_in(self, number: int, name: str) -> list[str]:
        sample = dict(enumerate(self._samples(name))).get(number, {})
        texts = [sample.get(box.name, "") for box in self._inputs(name)]
        return [""] * (len(self.boxes) - len(texts)) + texts

    def visit(self, given: dict[Any, Any], request: gr.Request) -> Visit:
        settings, document = self.sampling.read(given), given[self.document.index]
        catalog, earlier = self.watcher.catalog, given.get(self.turns, ())
        return Visit(catalog, self.worker, request.session_hash, settings, earlier, document)

    async def _answer(
        self, given: dict[Any, Any], request: gr.Request
    ) -> AsyncIterator[tuple[Any, ...]]:
        name, earlier = given[self.picker], given[self.turns]
        wanted = self._inputs(name)
        boxes = zip(wanted, self.boxes[-len(wanted) :], strict=True)
        inputs = {one.name: given[box] or "" for one, box in boxes}
        turn, main_box = Turn(_joined(inputs)), gr.update(value="")
        turns, visit = [*earlier, turn], self.visit(given, request)
        answering = visit.answer(turn, name, None if name == AUTO else inputs)
        with shown_errors():
            async with aclosing(answering) as changes:
                async for _ in changes:
                    status = views.status(turn) + views.sources(turn)
                    yield turns, views.chat(turns), status, main_box
                    main_box = gr.skip()  # the visitor may be typing the next message
