"""The page's sampling settings, and its button for a document."""

import html
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gradio as gr

from adapters.retrieval.index import Index
from gpt.errors import GraftError
from gpt.generate.sampling import MAX_NEW_TOKENS, Sampling
from serve.page import uploads

SLIDERS = {
    "temperature": ("Temperature", 0, 2, 0.05),
    "top_k": ("Top-k (0: off)", 0, 200, 1),
    "top_p": ("Top-p", 0.05, 1, 0.01),
    "min_p": ("Min-p", 0, 1, 0.01),
    "repetition_penalty": ("Repetition penalty", 1, 2, 0.01),
    "max_new_tokens": ("Most new tokens", 1, MAX_NEW_TOKENS, 1),
}
QUIET: dict[str, Any] = {"queue": False, "show_progress": "hidden"}
# The browser sends the bytes in an event, so that the server needs no route that stores files.
SEND_FILE = f"""
element.querySelector("input").addEventListener("change", ({{target: {{files: [file]}}}}) => {{
    if (!file) return;
    const send = content => trigger("upload", {{name: file.name, content}});
    if (file.size > {uploads.MAX_BYTES}) return send("");
    const reader = new FileReader();
    reader.onload = () => send(reader.result.split(",").pop());
    reader.readAsDataURL(file);
}});
"""


@contextmanager
def shown_errors() -> Iterator[None]:
    try:
        yield
    except GraftError as error:
        raise gr.Error(html.escape(str(error)), print_exception=False) from None


class SamplingPanel:
    def __init__(self) -> None:
        with gr.Accordion("Sampling", open=False):
            self.keep = gr.Checkbox(True, label="Use each adapter's own settings")
            self.sliders = [
                gr.Slider(low, high, getattr(Sampling(), name), step=step, label=label)
                for name, (label, low, high, step) in SLIDERS.items()
            ]
            self.seed = gr.Number(-1, precision=0, label="Seed (-1: random)")
        gr.on([slider.input for slider in self.sliders], None, None, self.keep, js="() => false")
        self.inputs = {self.keep, self.seed, *self.sliders}

    def show(self, sampling: Sampling) -> dict[Any, Any]:
        values = (getattr(sampling, name) for name in SLIDERS)
        return dict(zip(self.sliders, values, strict=True)) | {self.keep: True}

    def read(self, given: dict[Any, Any]) -> dict[str, Any]:
        chosen = {
            name: type(getattr(Sampling(), name))(given[slider])
            for name, slider in zip(SLIDERS, self.sliders, strict=True)
            if not given[self.keep] and given[slider] is not None
        }
        seed = given[self.seed]
        return chosen | {"seed": None if seed is None or seed < 0 else seed}


class DocumentPicker:
    """A document is indexed in the visitor's own session, where no one else can search it."""

    def __init__(self) -> None:
        self.index = gr.State(None)
        with gr.Column(visible=False) as self.area:
            chooser = gr.HTML(
                "<label>Ask about your own document "
                f'<input type=file accept="{",".join(uploads.FORMATS)}"></label>',
                js_on_load=SEND_FILE,
            )
            receipt = gr.HTML(elem_id="document")
        chooser.upload(self._receive, None, [self.index, receipt], show_progress="hidden")

    def _receive(self, event: gr.EventData) -> tuple[Index, str]:
        name = str(event.name)[-200:]
        with shown_errors():
            index = Index.of(uploads.read_upload(name, str(event.content)))
        return index, f"<p class=aside>{html.escape(name)}: {len(index.table):,} passages</p>"
