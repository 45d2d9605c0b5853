"""Ollama's Modelfile, which holds the chat template in Go's syntax.

Jinja cannot be translated in general. So a few conversations are rendered, and what stands between
their messages becomes the Go template.
"""

import json
import re
from dataclasses import asdict

from gpt.chat.messages import Message
from gpt.errors import GraftError
from gpt.export.source import Render, Source
from gpt.generate.sampling import Sampling

SYSTEM = Message("system", "ProbeS")
FIRST, ANSWER = Message("user", "ProbeQ"), Message("assistant", "ProbeA")
SECOND = Message("user", "ProbeR")
PARAMETERS = {name: name for name in ("temperature", "top_k", "top_p", "min_p")}
PARAMETERS["repetition_penalty"] = "repeat_penalty"

# The `-` takes out the layout's own blank space.
CHAT = """\
{{- $first := true }}
{{- range $i, $message := .Messages }}
  {{- $last := eq (len (slice $.Messages $i)) 1 }}
  {{- if eq .Role "user" }}
    {{- if and $.System $first $last }}%(only_with_system)s
    {{- else if and $.System $first }}%(first_with_system)s
    {{- else if $first }}%(first)s
    {{- else if and $.System $last }}%(last_with_system)s
    {{- else }}%(later)s
    {{- end }}
    {{- $first = false }}
    {{- .Content }}
    {{- if $last }}%(prompt)s{{ end }}
  {{- else if eq .Role "assistant" }}
    {{- if $last }}%(prompt)s{{ else }}%(answer)s{{ end }}
    {{- .Content }}
  {{- end }}
{{- end }}"""


def _in_go(text: str) -> str:
    """As string literals, in which no quote or brace can end the template."""
    parts = text.split(SYSTEM.content)
    literals = (f"{{{{ {json.dumps(part, ensure_ascii=False)} }}}}" * bool(part) for part in parts)
    return "{{ $.System }}".join(literals)


def go_template(render: Render, start: str) -> str:
    """`start` is the text of the token that Ollama itself puts first."""

    def around(*messages: Message) -> list[str]:
        """What stands before, between and after the turns, with the system message in it."""
        turns = [message.content for message in messages if message != SYSTEM]
        parts = re.split("|".join(turns), render(messages).removeprefix(start))
        if len(parts) != len(turns) + 1:
            raise GraftError("the chat template drops or repeats messages")
        return parts

    _, prompt = around(FIRST)
    first, answer, later, _ = around(FIRST, ANSWER, SECOND)
    try:
        only, _ = around(SYSTEM, FIRST)
        opening, _, closing, _ = around(SYSTEM, FIRST, ANSWER, SECOND)  # Mistral's puts it last
    except GraftError:  # the template takes no system message, so it opens the first question
        only = opening = f"{first}{SYSTEM.content}\n\n"
        closing = later
    parts = {"first": first, "later": later, "answer": answer, "prompt": prompt}
    parts |= {"only_with_system": only, "first_with_system": opening, "last_with_system": closing}
    return CHAT % {name: _in_go(text) for name, text in parts.items()}


def modelfile(source: Source, model: str, adapter: str | None) -> str:
    """For the GGUF files called `model` and `adapter` in the same folder."""
    tokenizer = source.tokenizer
    start = tokenizer.decode(tokenizer.start_ids)
    template = go_template(source.render, start) if source.template else "{{ .Prompt }}"
    lines = [f"FROM ./{model}", *([f"ADAPTER ./{adapter}"] if adapter else [])]
    lines.append(f'TEMPLATE """{template}"""')
    lines += (
        f'PARAMETER stop "{tokenizer.decode([end_id])}"' for end_id in source.tokenizer.end_ids
    )
    sampling = (
        asdict(Sampling()) | source.tokenizer.chat.sampling
    )  # all of them, as Ollama's own defaults differ
    lines += (f"PARAMETER {theirs} {sampling[ours]}" for ours, theirs in PARAMETERS.items())
    return "\n".join(lines) + "\n"
