"""Answering a question from a passage."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

from adapters.tasks.base import MARKS, Example, Input, Task
from adapters.tasks.fields import Fields, as_text, as_texts
from adapters.tasks.metrics import answer_scores
from adapters.tasks.parsing.questions import split_question
from gpt.chat.messages import trim
from gpt.data.formats.cells import LIST_IN_A_CELL, TEXTS_IN_A_CELL, parsed, parsed_if
from gpt.generate.sampling import Sampling

UNANSWERABLE = "The passage does not say."
_SQUAD_IN_A_CELL = re.compile(r"""\s*\[?\{["'](text|answer_start)["']:""")


class QuestionAnswering(Task):
    columns = {
        "passage": ("context", "passage", "paragraph", "document", "story", "text"),
        "question": ("question", "query"),
        "answer": ("answers", "answer", "answers.text", "answer_text", "response", "chosen"),
        **MARKS,
    }
    inputs: ClassVar[Sequence[Input]] = (
        Input("passage", "Passage", lines=5),
        Input("question", "Question"),
    )
    sampling = Sampling(temperature=0, max_new_tokens=64)
    samples: ClassVar[Sequence[Mapping[str, str]]] = (
        {
            "passage": "The lighthouse on Skerry Point was built in 1874 from local granite. Its "
            "lamp burned oil until 1932, and the last keeper, Mara Lind, left in 1988.",
            "question": "Who was the last keeper?",
        },
    )
    phrasings: ClassVar[Sequence[str]] = (
        "{passage}\n\n{question}",
        "{passage}\n{question}",
        "{passage} {question}",
        "{passage}\n\nQuestion: {question}",
        "Context: {passage}\nQ: {question}",
        "Answer from the text.\n\n{passage}\n\n{question}",
        "{question}\n\n{passage}",
    )

    def prompt(self, inputs: Mapping[str, str]) -> str:
        return f"{trim(inputs['passage'])}\n\nQuestion: {inputs['question'].strip()}"

    def parse(self, text: str) -> dict[str, str]:
        passage, question = split_question(re.sub(r"(?i)\b(answer|a):$", "", text.strip()).strip())
        passage = re.sub(r"(?i)^(context|passage|text):\s*", "", passage)
        return {"passage": passage, "question": question}

    def unnest(self, record: dict[str, Any]) -> Iterable[dict[str, Any]]:
        if "paragraphs" not in record:
            yield record
            return
        for paragraph in record["paragraphs"]:
            for question in paragraph["qas"]:
                yield {key: value for key, value in paragraph.items() if key != "qas"} | question

    def example(self, fields: Fields) -> Example:
        passage = as_text(parsed_if(TEXTS_IN_A_CELL, fields.value_for_text("passage")), "passage")
        answer = fields.value("answer")
        if isinstance(answer, str) and answer not in passage:  # what the passage has is a quotation
            if _SQUAD_IN_A_CELL.match(answer):
                answer = parsed(answer)
            is_plural = fields.column("answer").startswith("answers")
            answer = parsed_if(LIST_IN_A_CELL if is_plural else TEXTS_IN_A_CELL, answer)
        answers = as_texts(answer, "answer")
        # An empty list is how SQuAD 2.0 marks these. An empty cell may just be missing.
        if not answers and isinstance(answer, list | dict):
            answers = [UNANSWERABLE]
        asked = self.ask(passage=passage, question=fields.text("question")) if passage else []
        return Example(asked, answers, passage, declines=answers == [UNANSWERABLE])

    def score(self, answer: str, references: Sequence[str]) -> dict[str, float]:
        return answer_scores(answer, references, declining=UNANSWERABLE)
