"""Making an example fit the context. It loses old turns and passage, never its question."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from adapters.tasks import Example
from gpt.chat.messages import Message
from gpt.chat.template import ChatTemplate
from gpt.data.batches import Row
from gpt.generate.request import continuation_prompt
from gpt.tokenizer import Tokenizer

MAX_CHARS_PER_TOKEN = 32
"""Text longer than this many characters for each token of room is not worth tokenizing."""


def without_oldest_turn(messages: Sequence[Message]) -> list[Message] | None:
    """A system message stays. None if only one message of the user's is left."""
    turns = [index for index, message in enumerate(messages) if message.role == "user"]
    return [*messages[: turns[0]], *messages[turns[1] :]] if len(turns) > 1 else None


@dataclass(frozen=True)
class Fitter:
    template: ChatTemplate
    tokenizer: Tokenizer
    max_length: int

    def length(self, messages: Sequence[Message]) -> int:
        characters = sum(len(content) for _, content in messages)
        if characters > MAX_CHARS_PER_TOKEN * self.max_length:
            return characters
        return len(self.template.prompt(messages, self.tokenizer))

    def room_beside(self, answer_tokens: int) -> int:
        """For a prompt. An answer is promised no more than a quarter of the context."""
        return self.max_length - min(answer_tokens, self.max_length // 4)

    def prompt(self, example: Example, room: int, around: str = "") -> list[Message] | None:
        """The prompt in at most `room` tokens, with its passage cut to the part near `around`."""
        messages = list(example.prompt)
        while self.length(messages) > room:
            if not (shorter := without_oldest_turn(messages)):
                return self._cut_passage(messages, example.passage, room, around)
            messages = shorter
        return messages

    def _cut_passage(
        self, messages: list[Message], passage: str, room: int, around: str
    ) -> list[Message] | None:
        *earlier, last = messages
        found = passage.find(around) if around else -1

        def with_characters(count: int) -> list[Message]:
            centred = found + (len(around) - count) // 2
            start = 0 if found + len(around) <= count or found < 0 else centred
            kept = passage[min(start, len(passage) - count) :][:count]
            if start and last.content.startswith(passage):
                kept = kept.lstrip()  # space at a cut is no indent
            return [*earlier, Message(last.role, last.content.replace(passage, kept, 1))]

        counts = range(len(around) if found >= 0 else 1, len(passage))
        fitting = bisect_right(counts, room, key=lambda count: self.length(with_characters(count)))
        return with_characters(counts[fitting - 1]) if fitting else None

    def row(self, example: Example) -> tuple[Row, bool] | None:
        """The example as tokens and whether it was cut; None if its question leaves no room."""
        limit = self.max_length + 1  # the last token is only predicted
        answer = Message("assistant", example.answers[0][: MAX_CHARS_PER_TOKEN * limit])
        if example.is_plain_text:
            return self._plain_row(answer.content, limit)
        answer_length = len(self.tokenizer.encode(answer.content)) + 1
        # A long answer may push out half of the prompt; past that it is cut itself.
        for reserved in (min(answer_length, limit // 2), min(answer_length, max(1, limit // 8))):
            if prompt := self.prompt(example, limit - reserved, example.evidence or answer.content):
                ids, trained = self.template.encode([*prompt, answer], self.tokenizer)
                row = Row(np.array(ids[:limit], np.uint32), np.array(trained[:limit]))
                return row, len(ids) > limit or prompt != list(example.prompt)
        return None

    def _plain_row(self, text: str, limit: int) -> tuple[Row, bool]:
        start = continuation_prompt(self.tokenizer, "")
        ids = [*start, *self.tokenizer.encode(text), self.tokenizer.end_id]
        tokens = np.array(ids[:limit], np.uint32)
        return Row(tokens, np.arange(len(tokens)) >= len(start)), len(ids) > limit
