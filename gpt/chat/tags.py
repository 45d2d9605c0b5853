"""Graft's own template, for models that have none."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files

from gpt.chat.controls import spaced_out
from gpt.chat.messages import Message, is_trained, trim
from gpt.chat.template import ChatTemplate
from gpt.tokenizer import Tokenizer

ROLES = ("system", "user", "assistant", "tool")


@dataclass(frozen=True)
class TagTemplate(ChatTemplate):
    """Role tags are plain text: a new token's embedding would stay untrained under LoRA."""

    system: str = "<|system|>"
    user: str = "<|user|>"
    assistant: str = "<|assistant|>"
    tool: str = "<|tool|>"
    prefix_space: bool = False
    """SentencePiece's space before every turn, which adapters of format 1 were trained with."""

    @property
    def _escapes(self) -> dict[str, str]:
        return {tag: spaced_out(tag) for tag in (self.system, self.user, self.assistant, self.tool)}

    def _defuse(self, content: str) -> str:
        for tag, escaped in self._escapes.items():
            content = content.replace(tag, escaped)
        return trim(content)

    def as_jinja(self, tokenizer: Tokenizer) -> str:
        tags = {role: getattr(self, role) for role in ROLES}
        escapes = [list(pair) for pair in self._escapes.items()]
        return (
            "{{ bos_token }}" * bool(tokenizer.start_ids)
            + f"{{% set tags = {tags!r} %}}{{% set escapes = {escapes!r} %}}"
            + files(__package__).joinpath("tags.jinja").read_text()
        )

    def prompt(self, messages: Sequence[Message], tokenizer: Tokenizer) -> list[int]:
        ids = self.encode(messages, tokenizer)[0]
        if messages[-1].role != "assistant":
            return ids
        begun = messages[-1].content
        return ids[:-1] + tokenizer.encode_more(begun[len(begun.rstrip()) :])

    def encode(
        self, messages: Sequence[Message], tokenizer: Tokenizer
    ) -> tuple[list[int], list[bool]]:
        ids, trained = list(tokenizer.start_ids), [False] * len(tokenizer.start_ids)
        asked = ""

        def append(text: str, *ending: int, is_trained: bool = False) -> None:
            encode = tokenizer.encode_more if ids and not self.prefix_space else tokenizer.encode
            ids.extend([*encode(text), *ending])
            trained.extend([is_trained] * (len(ids) - len(trained)))

        for message in messages:
            role, content = message
            if role != "assistant":
                asked += f"{getattr(self, role)}\n{self._defuse(content)}\n"
                continue
            # Encoded apart, so that a prompt has the same tokens with and without its answer.
            append(f"{asked}{self.assistant}\n")
            append(self._defuse(content), tokenizer.end_id, is_trained=is_trained(message))
            asked = ""
        if asked:
            append(f"{asked}{self.assistant}\n")
        return ids, trained
