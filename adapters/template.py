"""The one chat template, for training, evaluation and serving alike."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Literal, NamedTuple

from gpt.tokenizer import Tokenizer

Role = Literal["system", "user", "assistant", "tool"]


class Message(NamedTuple):
    role: Role
    content: str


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
        return content.strip()

    def as_jinja(self, tokenizer: Tokenizer) -> str:
        """The text that `encode` encodes, for transformers, vLLM and llama.cpp."""
        escapes = "".join(f" | replace({tag!r}, {new!r})" for tag, new in self._escapes.items())
        return (
            "{{ bos_token }}" * bool(tokenizer.start_ids)
            + f"{{% set tags = {asdict(self)!r} %}}{{% for message in messages %}}"
            + f"{{{{ tags[message['role']] + '\\n' + (message['content']{escapes} | trim) }}}}"
            + "{{ eos_token if message['role'] == 'assistant' else '\\n' }}{% endfor %}"
            + "{% if add_generation_prompt %}{{ tags['assistant'] + '\\n' }}{% endif %}"
        )

    def encode(
        self, messages: Sequence[Message], tokenizer: Tokenizer
    ) -> tuple[list[int], list[bool]]:
        """Token ids, and which of them the assistant says. Its end-of-text token is one of those.

        Unless the assistant spoke last, the ids end where its answer would begin.
        """
        ids, spoken = list(tokenizer.start_ids), [False] * len(tokenizer.start_ids)
        asked = ""

        def append(tokens: list[int], by_assistant: bool) -> None:
            ids.extend(tokens)
            spoken.extend([by_assistant] * len(tokens))

        for role, content in messages:
            if role != "assistant":
                asked += f"{getattr(self, role)}\n{self._defuse(content)}\n"
                continue
            # Encoded apart, so that a prompt has the same tokens with and without its answer.
            append(tokenizer.encode(f"{asked}{self.assistant}\n"), by_assistant=False)
            append([*tokenizer.encode(self._defuse(content)), tokenizer.end_id], by_assistant=True)
            asked = ""
        if asked:
            append(tokenizer.encode(f"{asked}{self.assistant}\n"), by_assistant=False)
        return ids, spoken
