"""A model's own chat template."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from typing import Any, Self

from gpt.chat.calls import PLAIN_CALLS
from gpt.chat.dialect import MARK, Dialect, Turn, common_start, dialect_of
from gpt.chat.jinja import RefusedChatError
from gpt.chat.messages import AFTER_THINKING, THINK, Message, ToolsMessage, split_reasoning
from gpt.chat.template import AnswerForm, ChatTemplate
from gpt.errors import GraftError
from gpt.tokenizer import Tokenizer

NO_THINKING = "{% if enable_thinking is not defined %}{% set enable_thinking = false %}{% endif %}"
END_THINKING = f"{{% if add_generation_prompt %}}{{{{ {AFTER_THINKING!r} }}}}{{% endif %}}"
TRAINING_DATE = datetime(2025, 1, 1)
"""Some templates write the date, and a run must find the same tokens when it resumes."""


@dataclass(frozen=True)
class ModelTemplate(ChatTemplate):
    jinja: str
    thinks: bool = True
    """False turns a model's reasoning off, for an adapter that was trained without any."""

    def thinking(self, thinks: bool) -> Self:
        return replace(self, thinks=thinks)

    def as_jinja(self, tokenizer: Tokenizer) -> str:
        if self.thinks:
            return self.jinja
        if dialect_of(self.jinja, tokenizer).always_thinks:
            return self.jinja.removesuffix("\n") + END_THINKING
        return NO_THINKING * ("enable_thinking" in self.jinja) + self.jinja

    def _renderer(
        self, messages: Sequence[Message], tokenizer: Tokenizer, now: datetime | None = None
    ) -> tuple[Dialect, list[Turn], Callable[..., str]]:
        dialect = dialect_of(self.jinja, tokenizer)
        turns, functions = dialect.turns(messages)
        switch: dict[str, Any] = {} if self.thinks else {"enable_thinking": False}
        return dialect, turns, partial(dialect.render, functions=functions, now=now, **switch)

    def prompt(self, messages: Sequence[Message], tokenizer: Tokenizer) -> list[int]:
        dialect, turns, render = self._renderer(messages, tokenizer)
        *asked, last = turns
        if last.role != "assistant" or last.calls:
            text = render(turns, add_generation_prompt=True)
        elif last.text.startswith(THINK):  # and is still reasoning
            text = render(asked, add_generation_prompt=True, enable_thinking=True)
            text = re.sub(rf"{THINK}\s*$", "", text) + dialect.controls.escape(last.text, True)
        else:
            begun = replace(last, text=f"{last.text}{MARK}end")
            text = "".join(_prompt_and_answer([*asked, begun], dialect, render))
        return dialect.controls.encode(text.partition(f"{MARK}end")[0])[0]

    def encode(
        self, messages: Sequence[Message], tokenizer: Tokenizer
    ) -> tuple[list[int], list[bool]]:
        own = self.thinking(bool(split_reasoning(messages[-1].content)[0]))
        dialect, turns, render = own._renderer(messages, tokenizer, TRAINING_DATE)
        prompt, answer = _prompt_and_answer(turns, dialect, render)
        as_prompt = partial(render, add_generation_prompt=True)
        earlier = [index for index, turn in enumerate(turns[:-1]) if turn.is_trained]
        places = [_start_of(index, turns[:-1], prompt, dialect, as_prompt) for index in earlier]
        # Or a prompt's last newlines could be other tokens than they are without the answer.
        gap = dialect.controls.gap * prompt.endswith("\n")
        ids, starts = dialect.controls.encode(prompt + gap + answer, [*places, len(prompt)])
        trained, stop, end_ids = [False] * len(ids), len(ids), tokenizer.end_ids
        for start in starts:
            ends = (at + 1 for at in range(start, len(ids)) if ids[at] in end_ids)
            stop = next(ends, len(ids))
            trained[start:stop] = [start < starts[-1] or turns[-1].is_trained] * (stop - start)
        return ids[:stop], trained[:stop]

    def answer_form(self, messages: Sequence[Message], tokenizer: Tokenizer) -> AnswerForm:
        dialect, turns, render = self._renderer(messages, tokenizer)
        has_tools = any(isinstance(message, ToolsMessage) for message in messages)
        calls = (has_tools and dialect.calls) or PLAIN_CALLS
        if turns[-1].role == "assistant":
            return AnswerForm(calls=calls)
        is_thinking = render(turns, add_generation_prompt=True).rstrip().endswith(THINK)
        return AnswerForm(dialect.lead, f"{THINK}\n" * is_thinking, calls)


def _start_of(
    index: int, turns: list[Turn], text: str, dialect: Dialect, render: Callable[..., str]
) -> int:
    """Where an answer begins in `text`, which is `turns` as rendered."""
    changed = render([*turns[:index], turns[index].marked(), *turns[index + 1 :]])
    before = common_start(text, changed).removesuffix(f"{THINK}\n")
    return len(before.removesuffix(dialect.calls.opening) if dialect.calls else before)


def _prompt_and_answer(
    turns: list[Turn], dialect: Dialect, render: Callable[..., str]
) -> tuple[str, str]:
    """The prompt is always the one that the model will be asked with.

    Some templates write it differently once it is answered: Mistral's drops the system message.
    """
    prompt, whole = render(turns[:-1], add_generation_prompt=True), render(turns)
    if not prompt.rstrip().endswith(THINK):
        if whole.startswith(prompt):
            return prompt, whole[len(prompt) :]
        start = _start_of(len(turns) - 1, turns, whole, dialect, render)
        if start == len(whole):
            raise RefusedChatError(f"the model's chat template drops {turns[-1].text[:60]!r}")
        return prompt, dialect.lead * (not turns[-1].calls) + whole[start:]
    unreasoned = [*turns[:-1], replace(turns[-1], reasoning="")]
    whole = render(unreasoned)
    start = _start_of(len(turns) - 1, unreasoned, whole, dialect, render)
    return prompt, dialect.controls.escape(turns[-1].reasoning) + AFTER_THINKING + whole[start:]


def own_template(tokenizer: Tokenizer) -> ModelTemplate | None:
    """Some base models ship a template that they were never trained on, and would never end."""
    if not (source := tokenizer.chat.template):
        return None
    try:
        return ModelTemplate(source) if dialect_of(source, tokenizer).ends_answers else None
    except GraftError:  # a broken one is named when it is used, and `raw` does without it
        return ModelTemplate(source)
