"""What one model's template can say, found by rendering small chats, and chats put in its terms."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache
from os.path import commonprefix
from typing import Any

from gpt.chat.calls import Call, CallSyntax, Function, call_id, read_calls
from gpt.chat.controls import SECRET, ControlTokens, any_of
from gpt.chat.jinja import RefusedChatError, render
from gpt.chat.messages import (
    AFTER_THINKING,
    END_THINK,
    THINK,
    Message,
    Role,
    ToolsMessage,
    is_trained,
    split_reasoning,
    with_reasoning,
)
from gpt.errors import GraftError
from gpt.notes import note
from gpt.tokenizer import Tokenizer

MARK = f"\ue000{SECRET}"
"""A text that no message has or begins like, to be found again in what is rendered."""
ARGUMENTS = {"key": "value"}
OFFERED = Function("offered", "Does it.", {"type": "object", "properties": {}})


def common_start(first: str, second: str) -> str:
    return commonprefix([first, second])  # noqa: RUF071 (these are no paths)


@dataclass(frozen=True)
class Turn:
    role: Role
    text: str
    reasoning: str = ""
    calls: Sequence[Call] = ()
    is_trained: bool = False

    def marked(self) -> "Turn":
        """Whichever part of it is written first, that now begins differently."""
        text, reasoning = (part and MARK + part for part in (self.text, self.reasoning))
        calls = [Call(MARK + name, arguments) for name, arguments in self.calls]
        return replace(self, text=text, reasoning=reasoning, calls=calls)


ASKED = Turn("user", "Hello")


@dataclass
class Dialect:
    source: str
    tokenizer: Tokenizer
    note_once: Callable[[str], None] = field(default_factory=lambda: cache(note))

    @cached_property
    def controls(self) -> ControlTokens:
        return ControlTokens(self.tokenizer, self.source)

    def render(self, turns: Sequence[Turn], functions: Sequence[Function], **options: Any) -> str:
        escape, tools = self.controls.escape, [function.as_tool() for function in functions]
        variables: dict[str, Any] = {"add_generation_prompt": False, "tools": escape(tools) or None}
        variables |= self.tokenizer.chat.special_tokens | options
        try:
            text = render(self.source, messages=self._as_messages(turns), **variables)
        except RefusedChatError as error:
            asked = next((turn.text for turn in turns if turn.role == "user"), "")
            raise RefusedChatError(f"{error} (it opens {asked[:60]!r})") from None
        # Some templates have no switch, and always open the reasoning.
        is_off = variables.get("enable_thinking") is False and variables["add_generation_prompt"]
        return text + AFTER_THINKING * (is_off and text.rstrip().endswith(THINK))

    def _as_messages(self, turns: Sequence[Turn]) -> list[dict[str, Any]]:
        """As transformers has them. A result belongs to the first call that has none yet."""
        escape, messages, open_calls, count = self.controls.escape, [], list[Any](), 0
        for turn in turns:
            text, message = turn.text, dict[str, Any](role=turn.role)
            if turn.reasoning and "reasoning_content" in self.source:
                message["reasoning_content"] = escape(turn.reasoning)
            else:
                text = with_reasoning(turn.reasoning, text)
            message["content"] = escape(text, is_answer=turn.role == "assistant")
            if turn.calls:
                open_calls = [
                    {"id": call_id(n), "type": "function", "function": escape(call._asdict())}
                    for n, call in enumerate(turn.calls, count)
                ]
                message["tool_calls"], count = list(open_calls), count + len(open_calls)
            elif turn.role == "tool" and open_calls:
                call = open_calls.pop(0)
                message |= {"tool_call_id": call["id"], "name": call["function"]["name"]}
            messages.append(message)
        return messages

    def _probe(self, *turns: Turn, offers: bool = False, **options: Any) -> str:
        offers |= any(turn.calls for turn in turns)
        try:
            return self.render(turns, [OFFERED] * offers, **options)
        except GraftError:
            return ""

    @cached_property
    def _around_answer(self) -> tuple[str, str]:
        before, _, after = self.render([ASKED, Turn("assistant", MARK)], []).partition(MARK)
        return before, after

    @cached_property
    def _end_token(self) -> re.Pattern[str]:
        return any_of(self.tokenizer.decode([index]) for index in self.tokenizer.end_ids)

    @property
    def ends_answers(self) -> bool:
        """Whether what it writes after an answer is one of the model's end tokens."""
        return bool(self._end_token.match(self._around_answer[1].lstrip()))

    @cached_property
    def lead(self) -> str:
        """The space that it writes before an answer."""
        before = self._around_answer[0].removeprefix(self._probe(ASKED, add_generation_prompt=True))
        return before if before.isspace() else ""

    @cached_property
    def always_thinks(self) -> bool:
        """Whether its prompt opens the reasoning, whatever it is told."""
        on, off = (
            self._probe(ASKED, add_generation_prompt=True, enable_thinking=x) for x in (1, 0)
        )
        return on == off and on.rstrip().endswith(THINK)

    @cached_property
    def takes_system(self) -> bool:
        return MARK in self._probe(Turn("system", MARK), ASKED)

    def _written(self, count: int) -> str:
        """An answer of so many calls, from a template that lists the tools."""
        calling = self._probe(ASKED, Turn("assistant", "", calls=[Call(MARK, ARGUMENTS)] * count))
        speaking = self._probe(ASKED, Turn("assistant", "\ue001"), offers=True)
        answer = calling[len(common_start(calling, speaking)) :]
        return self._end_token.split(answer)[0] if OFFERED.name in speaking else ""

    @cached_property
    def calls(self) -> CallSyntax | None:
        """None unless it lists tools, and writes a call as its name and then its JSON."""
        call = f"{MARK}(.*?){re.escape(json.dumps(ARGUMENTS))}"
        one, two = (
            re.fullmatch("(.*?)" + "(.*?)".join([call] * n) + "(.*)", self._written(n), re.DOTALL)
            for n in (1, 2)
        )
        if not (one and one[1].strip() and one[2]):
            return None
        return CallSyntax(one[1].lstrip(), one[2], two[3] if two else None, one[3])

    def turns(self, messages: Sequence[Message]) -> tuple[list[Turn], list[Function]]:
        """What the template has no place for goes into the messages that it does take."""
        turns, functions, is_moved = list[Turn](), list[Function](), False
        for message in messages:
            if isinstance(message, ToolsMessage) and self.calls:
                functions += message.functions
                continue
            turn = self._turn(message)
            if is_moved and turn.role == turns[-1].role:
                turn = replace(turn, text=f"{turns.pop().text}\n\n{turn.text}")
            turns.append(turn)
            is_moved = turn.role != message.role or isinstance(message, ToolsMessage)
        return turns, functions

    def _turn(self, message: Message) -> Turn:
        role, text = message
        if role == "system" and not self.takes_system:
            return Turn("user", text)
        if role == "tool" and not self.calls:
            return Turn("user", f"Result: {text}")
        if role != "assistant":
            return Turn(role, text)
        knows_reasoning = END_THINK in self.source or "reasoning_content" in self.source
        reasoning, text = split_reasoning(text) if knows_reasoning else ("", text)
        said, calls = read_calls(text) if self.calls else (text, [])
        if calls and said.strip() and not self._keeps_text_beside_calls:
            self.note_once("the model's chat template leaves out the text that goes with a call")
        return Turn(role, said.rstrip() if calls else text, reasoning, calls, is_trained(message))

    @cached_property
    def _keeps_text_beside_calls(self) -> bool:
        return MARK in self._probe(ASKED, Turn("assistant", MARK, calls=[Call("offered", {})]))


@lru_cache(8)
def dialect_of(source: str, tokenizer: Tokenizer) -> Dialect:
    return Dialect(source, tokenizer)
