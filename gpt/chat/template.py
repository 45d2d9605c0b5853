"""The one chat template, for training, evaluation and serving alike."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Literal, NamedTuple

from gpt.tokenizer import Tokenizer

Role = Literal["system", "user", "assistant", "tool"]


class Message(NamedTuple):
    role: Role
    content: str


class UntrainedMessage(Message):
    """An answer that is only context. A third field would break `role, content = message`."""

    __slots__ = ()


def trim(text: str) -> str:
    """`text` without the blank space around it, but with the indent of its first line.

    One space is no indent unless a later line has one: completions are often written so.
    """
    body = text.strip()
    if not (body and text[0].isspace()):
        return body
    indent = text[: len(text) - len(text.lstrip())].split("\n")[-1]
    return indent + body if indent != " " or "\n " in body else body


_TRIM_IN_JINJA = (
    "{% set body = text | trim %}"
    "{% set indent = text[:(text | length) - (text.lstrip() | length)].split('\\n')[-1] %}"
    "{{ indent + body if body and (indent != ' ' or '\\n ' in body) else body }}"
)


@dataclass(frozen=True)
class ChatTemplate:
    """Role tags are plain text: a new token's embedding would stay untrained under LoRA."""

    system: str = "<|system|>"
    user: str = "<|user|>"
    assistant: str = "<|assistant|>"
    tool: str = "<|tool|>"

    @property
    def _escapes(self) -> dict[str, str]:
        """A tag inside a message is spaced out, or it could open a turn of its own."""
        tags = (self.system, self.user, self.assistant, self.tool)
        return {tag: f"{tag[:2]} {tag[2:-2]} {tag[-2:]}" for tag in tags}

    def _defuse(self, content: str) -> str:
        for tag, escaped in self._escapes.items():
            content = content.replace(tag, escaped)
        return trim(content)

    def as_jinja(self, tokenizer: Tokenizer) -> str:
        """The text that `encode` encodes, for transformers, vLLM and llama.cpp."""
        escapes = "".join(f" | replace({tag!r}, {new!r})" for tag, new in self._escapes.items())
        return (
            "{{ bos_token }}" * bool(tokenizer.start_ids)
            + f"{{% set tags = {asdict(self)!r} %}}{{% for message in messages %}}"
            + "{{ tags[message['role']] + '\\n' }}"
            + f"{{% set text = message['content']{escapes} %}}{_TRIM_IN_JINJA}"
            + "{{ eos_token if message['role'] == 'assistant' else '\\n' }}{% endfor %}"
            + "{% if add_generation_prompt %}{{ tags['assistant'] + '\\n' }}{% endif %}"
        )

    def encode(
        self, messages: Sequence[Message], tokenizer: Tokenizer
    ) -> tuple[list[int], list[bool]]:
        """Token ids, and which are trained on: the answers, each with its end-of-text token.

        Unless the assistant spoke last, the ids end where its answer would begin.
        """
        ids, trained = list(tokenizer.start_ids), [False] * len(tokenizer.start_ids)
        asked = ""

        def append(tokens: list[int], is_trained: bool = False) -> None:
            ids.extend(tokens)
            trained.extend([is_trained] * len(tokens))

        for message in messages:
            role, content = message
            if role != "assistant":
                asked += f"{getattr(self, role)}\n{self._defuse(content)}\n"
                continue
            # Encoded apart, so that a prompt has the same tokens with and without its answer.
            append(tokenizer.encode(f"{asked}{self.assistant}\n"))
            answer = [*tokenizer.encode(self._defuse(content)), tokenizer.end_id]
            append(answer, is_trained=not isinstance(message, UntrainedMessage))
            asked = ""
        if asked:
            append(tokenizer.encode(f"{asked}{self.assistant}\n"))
        return ids, trained
