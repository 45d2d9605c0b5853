"""A model's own chat template."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from typing import Any, Self

from gpt.chat.calls import PLAIN_CALLS
from gpt.chat.dialect import MARK, Dialect, Turn, common_start, dialect_of
from gpt.chat.messages import END_THINK, THINK, Message, ToolsMessage
from gpt.chat.template import AnswerForm, ChatTemplate
from gpt.errors import GraftError
from gpt.tokenizer import Tokenizer

NO_THINKING = "{% if enable_thinking is not defined %}{% set enable_thinking = false %}{% endif %}"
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
        return NO_THINKING * (not self.thinks and "enable_thinking" in self.jinja) + self.jinja

    def _renderer(
        self, messages: Sequence[Message], tokenizer: Tokenizer, **options: Any
    ) -> tuple[Dialect, list[Turn], Callable[..., str]]:
        dialect = dialect_of(self.jinja, tokenizer)
        turns, functions = dialect.turns(messages)
        is_answered = turns and turns[-1].role == "assistant"
        if not (turns[-1].reasoning if is_answered else self.thinks):
            options["enable_thinking"] = False
        return dialect, turns, partial(dialect.render, functions=functions, **options)

    def prompt(self, messages: Sequence[Message], tokenizer: Tokenizer) -> list[int]:
        dialect, turns, render = self._renderer(messages, tokenizer)
        if turns and turns[-1].role == "assistant" and not turns[-1].calls:
            begun = replace(turns[-1], text=f"{turns[-1].text.rstrip()}{MARK}end")
            text = "".join(_prompt_and_answer([*turns[:-1], begun], dialect, render))
            return dialect.controls.encode(text.partition(f"{MARK}end")[0])[0]
        return dialect.controls.encode(render(turns, add_generation_prompt=True))[0]

    def encode(
        self, messages: Sequence[Message], tokenizer: Tokenizer
    ) -> tuple[list[int], list[bool]]:
        dialect, turns, render = self._renderer(messages, tokenizer, now=TRAINING_DATE)
        prompt, answer = _prompt_and_answer(turns, dialect, render)
        as_prompt = partial(render, add_generation_prompt=True)
        earlier = [index for index, turn in enumerate(turns[:-1]) if turn.is_trained]
        places = [_start_of(index, turns[:-1], prompt, dialect, as_prompt) for index in earlier]
        # Or a prompt's last newlines could be other tokens than they are without the answer.
        gap = dialect.controls.gap * prompt.endswith("\n")
        ids, starts = dialect.controls.encode(prompt + gap + answer, [*places, len(prompt)])
        trained, stop = [False] * len(ids), len(ids)
        for start in starts:
            ends = (at + 1 for at in range(start, len(ids)) if ids[at] in tokenizer.end_ids)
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
        return prompt, dialect.lead * (not turns[-1].calls) + whole[start:]
    unreasoned = [*turns[:-1], replace(turns[-1], reasoning="")]
    whole = render(unreasoned)
    start = _start_of(len(turns) - 1, unreasoned, whole, dialect, render)
    return prompt, f"{dialect.controls.escape(turns[-1].reasoning)}\n{END_THINK}\n\n{whole[start:]}"


def own_template(tokenizer: Tokenizer) -> ModelTemplate | None:
    """Some base models ship a template that they were never trained on, and would never end."""
    if not (source := tokenizer.chat.template):
        return None
    try:
        return ModelTemplate(source) if dialect_of(source, tokenizer).ends_answers else None
    except GraftError:  # a broken one is named when it is used, and `raw` does without it
        return ModelTemplate(source)
