"""Following instructions and holding a conversation."""

from collections.abc import Sequence

from adapters.tasks import Example, Fields, Message, Sampling, Task
from adapters.tasks.chats import is_chat, read_messages, up_to_last_answer
from adapters.tasks.metrics import rouge_scores


class Instruction(Task):
    columns = {
        "instruction": ("instruction", "prompt", "question", "input"),
        "input": ("input", "context"),
        "output": ("output", "response", "completion", "answer"),
        "system": ("system", "system_prompt"),
        "messages": ("messages", "conversations", "conversation"),
    }
    sampling = Sampling(temperature=0.3, repetition_penalty=1.1)
    conversational = True
    samples = ({"text": "Give three tips for sleeping well."}, {"text": "What is a black hole?"})

    def example(self, fields: Fields) -> Example:
        system = fields.text("system") if "system" in fields else ""
        opening = [Message("system", system)] if system else []
        if "messages" in fields and fields.value("messages"):
            return _last_exchange(opening + read_messages(fields.value("messages")))
        instruction = fields.value("instruction")
        if is_chat(instruction):  # prompt and completion, each a list of messages
            return _last_exchange(opening + read_messages(instruction + fields.value("output")))
        instruction = fields.text("instruction")
        passage = fields.text("input") if "input" in fields else ""
        if passage == instruction:  # `input` was the only column for both
            passage = ""
        asked = self.ask(text=f"{instruction}\n\n{passage}".strip())
        return Example(asked and opening + asked, fields.texts("output"), passage)

    def score(self, answer: str, references: Sequence[str]) -> dict[str, float]:
        return rouge_scores(answer, references)


def _last_exchange(messages: list[Message]) -> Example:
    """Earlier answers stay in the prompt, where they are trained on too."""
    kept = up_to_last_answer(messages)
    return Example(kept[:-1], [answer.content for answer in kept[-1:]])
