"""The Gradio page: pick an adapter, fill in its task's boxes, and read the answer as it comes."""

import html
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import gradio as gr

from adapters.assistant import BASE, Assistant
from adapters.template import Message
from gpt.errors import GraftError
from gpt.generate.engine import Generation
from serve.worker import Worker

MAX_NEW_TOKENS = 2048
MAX_WAITING = 256
THEME = gr.themes.Soft(
    primary_hue="emerald", font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"]
)
CSS = """
.gradio-container { max-width: 900px !important; width: 100%; margin: auto; }
#chat .message-content { white-space: pre-wrap; }
"""


@dataclass
class Turn:
    voice: str
    question: str
    answer: str = ""


def _as_chat(turns: list[Turn]) -> list[dict[str, str]]:
    return [
        {"role": role, "content": html.escape(text)}  # even without Markdown, it is shown as HTML
        for turn in turns
        for role, text in (("user", turn.question), ("assistant", turn.answer))
    ]


def _status(name: str, generation: Generation, seconds: float) -> str:
    count = len(generation.tokens)
    parts = [html.escape(name), f"{count} tokens", f"{count / seconds:.0f} tokens/s"]
    if generation.finish_reason:
        parts.append("finished" if generation.finish_reason == "stop" else "out of tokens")
    return " · ".join(parts)


class Page:
    def __init__(self, assistant: Assistant, worker: Worker) -> None:
        self.assistant, self.worker = assistant, worker
        self.box_count = max(len(voice.inputs) for voice in assistant.voices.values())

    def _controls(self, name: str) -> list[dict[str, Any]]:
        """A voice's settings and boxes. Boxes fill from the last, so the main one stays put."""
        voice = self.assistant.voices[name]
        sampling = voice.sampling
        settings = (sampling.temperature, sampling.top_k, sampling.top_p, sampling.max_new_tokens)
        return [
            *({"value": value} for value in settings),
            *[{"visible": False}] * (self.box_count - len(voice.inputs)),
            *({"visible": True, "label": box.label, "lines": box.lines} for box in voice.inputs),
        ]

    def answer(
        self,
        turns: list[Turn],
        name: str,
        seed: int | None,
        temperature: float,
        top_k: int,
        top_p: float,
        max_new_tokens: int,
        *texts: str,
    ) -> Iterator[tuple[Any, ...]]:
        """All of a request is in these arguments, so visitors cannot affect each other."""
        if name not in self.assistant.voices:
            raise gr.Error("Pick an adapter first.", print_exception=False)
        voice = self.assistant.voices[name]
        boxes = zip(voice.inputs, texts[-len(voice.inputs) :], strict=True)
        inputs = {box.name: text or "" for box, text in boxes}
        history = [
            message
            for turn in turns
            if turn.voice == name and turn.answer
            for message in (Message("user", turn.question), Message("assistant", turn.answer))
        ]
        turn = Turn(name, "\n\n".join(filter(None, inputs.values())))
        turns, started, main_box = [*turns, turn], time.perf_counter(), gr.update(value="")
        try:
            sampling = voice.sampling_with(
                temperature=temperature,
                top_k=int(top_k),
                top_p=top_p,
                max_new_tokens=min(int(max_new_tokens), MAX_NEW_TOKENS),
                seed=None if seed is None or seed < 0 else seed,
            )
            request = self.assistant.request(voice, inputs, sampling, history)
            with closing(self.worker.stream(request)) as stream:
                for generation in stream:
                    turn.answer = generation.text
                    status = _status(name, generation, time.perf_counter() - started)
                    yield turns, _as_chat(turns), status, main_box
                    main_box = gr.skip()  # the visitor may be typing the next message
        except GraftError as error:
            raise gr.Error(html.escape(str(error)), print_exception=False) from None

    def build(self, note: str) -> gr.Blocks:
        names = [*(name for name in self.assistant.voices if name != BASE), BASE]
        temperature, top_k, top_p, length, *first_boxes = self._controls(names[0])
        with gr.Blocks(title="Graft", analytics_enabled=False) as page:
            gr.HTML(f"<h1>Graft</h1><p>{html.escape(note)}</p>", padding=False)
            turns = gr.State([])
            picker = gr.Dropdown(names, value=names[0], label="Adapter", filterable=False)
            chat = gr.Chatbot(
                elem_id="chat",
                show_label=False,
                height=340,
                render_markdown=False,
                allow_tags=False,
                latex_delimiters=[],
                buttons=[],
            )
            status = gr.HTML(elem_id="status", padding=False)
            boxes = [gr.Textbox(**box) for box in first_boxes]
            with gr.Row():
                send, stop = gr.Button("Send", variant="primary"), gr.Button("Stop")
            with gr.Accordion("Sampling", open=False):
                sliders = [
                    gr.Slider(0, 2, step=0.05, label="Temperature", **temperature),
                    gr.Slider(0, 200, step=1, label="Top-k (0: off)", **top_k),
                    gr.Slider(0.05, 1, step=0.01, label="Top-p", **top_p),
                    gr.Slider(1, MAX_NEW_TOKENS, step=1, label="Most new tokens", **length),
                ]
                seed = gr.Number(-1, precision=0, label="Seed (-1: random)")

            picker.change(
                lambda name: [gr.update(**control) for control in self._controls(name or BASE)],
                picker,
                [*sliders, *boxes],
                queue=False,
                show_progress="hidden",
            )
            answering = gr.on(
                [send.click, boxes[-1].submit],
                self.answer,
                [turns, picker, seed, *sliders, *boxes],
                [turns, chat, status, boxes[-1]],
                concurrency_limit=self.assistant.engine.slots,
                show_progress="hidden",
            )
            stop.click(None, cancels=answering)
            chat.clear(lambda: ([], ""), None, [turns, status], cancels=answering)
        return page.queue(max_size=MAX_WAITING, api_open=False)
