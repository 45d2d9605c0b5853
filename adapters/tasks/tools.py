"""Calling functions, and answering with their results."""

import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from adapters.tasks import Example, Fields, Message, Prompt, Query, Sampling, Task
from adapters.tasks.base import MARKS
from adapters.tasks.metrics import rouge_scores
from adapters.tasks.parsing.chats import (
    CHAT_COLUMNS,
    last_exchange,
    messages_in,
    read_functions,
    read_messages,
    system_in,
    with_answer,
)
from adapters.tools.builtin import Calculator
from gpt.chat.calls import Call, Function, read_calls, write_calls
from gpt.chat.messages import ToolsMessage, is_trained
from gpt.data.formats.cells import parsed

CALCULATOR = Function("calculator", Calculator.description, Calculator.parameters)
WORKED_STEP = re.compile(r"<<([^<>=]*)=([^<>]*)>>")
FINAL_MARK = "####"


class Wanted(NamedTuple):
    name: str
    arguments: Mapping[str, Any]
    lists_options: bool = False

    def accepts(self, given: Mapping[str, Any]) -> bool:
        return _matches(given, self.arguments) if self.lists_options else given == self.arguments


def with_functions(messages: Sequence[Message], functions: Sequence[Function]) -> list[Message]:
    return [ToolsMessage.of(functions), *messages] if functions else list(messages)


class ToolUse(Task):
    columns = {
        **CHAT_COLUMNS,
        "tools": ("tools", "functions", "function"),
        "question": ("question", "problem"),
        "answer": ("answer", "solution", "ground_truth", "chosen"),
        **MARKS,
    }
    sampling = Sampling(temperature=0)
    conversational = True
    uses_tools = True
    samples = ({"text": "A crate holds 48 apples. How many apples are in 17 crates?"},)

    def compose(self, query: Query, fits: Callable[[Sequence[Message]], bool]) -> Prompt:
        return Prompt(with_functions(super().compose(query, fits).messages, query.functions))

    def example(self, fields: Fields) -> Example:
        functions = read_functions(fields.value("tools")) if "tools" in fields else []
        if fields.peek("messages"):
            chat = system_in(fields) + messages_in(fields, "messages")
            return self._chat(with_answer(chat, fields, "answer"), functions, fields)
        if functions:  # BFCL, whose key lists the values that it accepts for each argument
            ((name, accepted),) = parsed(fields.value("answer"))[0].items()
            call = Message("assistant", write_calls("", [Call(name, _first_accepted(accepted))]))
            asked = read_messages(parsed(fields.value("question"))[0])
            example = self._chat([*asked, call], functions, fields)
            return replace(example, key=Wanted(name, accepted, True))
        return self._worked_problem(fields)

    def _chat(self, messages: list[Message], functions: list[Function], fields: Fields) -> Example:
        if (example := last_exchange(messages, fields)).is_blank:
            return example
        asked, messages = example.prompt, messages[: len(example.prompt) + 1]
        example = replace(example, prompt=with_functions(asked, functions))
        # What is scored is the last call that is trained on or, with none, the chat's end.
        for index, message in enumerate(messages):
            if is_trained(message) and (calls := read_calls(message.content)[1]):
                asked, example = messages[:index], replace(example, key=Wanted(*calls[0]))
        return replace(example, query=replace(Query.of(asked, self.parse), functions=functions))

    def _worked_problem(self, fields: Fields) -> Example:
        """GSM8K, which writes a step as <<2*3=6>>. A quarter is kept for doing without a tool."""
        question, solution = fields.text("question"), fields.text("answer")
        messages, is_unaided = [Message("user", question)], zlib.crc32(question.encode()) % 4 == 0
        *steps, ending = (
            [WORKED_STEP.sub("", solution)] if is_unaided else WORKED_STEP.split(solution)
        )
        for text, expression, result in zip(steps[::3], steps[1::3], steps[2::3], strict=True):
            call = Call(CALCULATOR.name, {"expression": expression})
            said = write_calls(text.lstrip(), [call])  # space after a step is no indent
            messages += [Message("assistant", said), Message("tool", result.strip())]
        chat = [*messages, Message("assistant", ending.lstrip())]
        example = self._chat(chat, [] if is_unaided else [CALCULATOR], fields)
        return replace(example, query=Query({"text": question}, functions=[CALCULATOR]), key=None)

    def score(self, answer: str, references: Sequence[str]) -> dict[str, float]:
        if FINAL_MARK in references[0]:
            return {"accuracy": 100.0 * (_last_number(answer) == _last_number(references[0]))}
        return {"rouge_l": rouge_scores(answer, references)["rouge_l"]}

    def score_example(self, answer: str, example: Example) -> dict[str, float]:
        made, wanted = read_calls(answer)[1], example.key
        if wanted is None:
            return self.score(answer, example.answers)
        is_named = bool(made) and made[0].name == wanted.name
        scores = {
            "name_accuracy": 100.0 * is_named,
            "argument_accuracy": 100.0 * (is_named and wanted.accepts(made[0].arguments)),
        }
        if made and example.query:
            scores["valid_calls"] = 100.0 * _is_valid(made[0], example.query.functions)
        return scores


def _is_valid(call: Call, functions: Sequence[Function]) -> bool:
    from jsonschema import Draft202012Validator

    named = (function for function in functions if function.name == call.name)
    return any(Draft202012Validator(f.parameters).is_valid(call.arguments) for f in named)


def _last_number(text: str) -> float | None:
    found = re.findall(r"-?\d+(?:\.\d+)?", text.replace(",", ""))
    return float(found[-1]) if found else None


def _first_accepted(accepted: Mapping[str, list[Any]]) -> dict[str, Any]:
    return {name: values[0] for name, values in accepted.items() if values[:1] not in ([], [""])}


def _matches(given: Any, wanted: Any) -> bool:
    """As BFCL scores: "" marks an optional argument; case, spaces and punctuation do not count."""
    if isinstance(given, dict) and isinstance(wanted, dict):
        options = {name: one if isinstance(one, list) else [one] for name, one in wanted.items()}
        return given.keys() <= options.keys() and all(
            any(_matches(given.get(name, ""), value) for value in values)
            for name, values in options.items()
        )
    if isinstance(given, list) and isinstance(wanted, list):
        return len(given) == len(wanted) and all(map(_matches, given, wanted))
    if isinstance(given, str) and isinstance(wanted, str):
        given, wanted = (re.sub(r"[ ,./_*^-]", "", text).lower() for text in (given, wanted))
    return bool(given == wanted)
