"""Answering from passages that a search has found, and citing them."""

import random
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from adapters.tasks import Example, Fields, Input, Message, Prompt, Query, Source
from adapters.tasks.metrics import answer_scores
from adapters.tasks.qa import QuestionAnswering
from gpt.errors import GraftError

NOT_FOUND = "None of the sources answers that."
SOURCES = 5
NEAR_THE_BEST = 0.75
"""Passages that score less are listed but not read: each one distracts a small model."""
SET_SIZES, SET_CHARS = (1, 2, 2, 3, 3, 5), 2400
"""How many passages a training prompt shows, if they are no longer than this together."""
UNRELATED_SHARE = 0.125
CITATION = re.compile(r"\s*\[(\d+)\]\s*$")


def _numbered(passages: Iterable[str]) -> str:
    return "\n\n".join(f"[{number}] {text}" for number, text in enumerate(passages, 1))


class GroundedAnswering(QuestionAnswering):
    inputs = (Input("question", "Question"),)
    samples, phrasings = (), ("{question}",)
    uses_search = True

    def prompt(self, inputs: Mapping[str, str]) -> str:
        return super().prompt({"passage": "", **inputs})

    def parse(self, text: str) -> dict[str, str]:
        return {"question": text}

    def compose(self, query: Query, fits: Callable[[Sequence[Message]], bool]) -> Prompt:
        if query.search is None:
            raise GraftError(
                "this adapter answers from documents, and there are none: give --index"
            )
        question = query.inputs["question"]
        found = query.search(question, SOURCES)
        near = [one for one in found if one.score >= NEAR_THE_BEST]
        read = [one.text for one in near]
        while read and not fits(self.ask(passage=_numbered(read), question=question)):
            # The best passage loses its end before it would be lost whole.
            read = read[:-1] or [part for part in [read[0][: len(read[0]) * 7 // 8]] if part]
        shown = near[: len(read)]
        sources = [*shown, *(one for one in found if one not in shown)]
        return Prompt(
            self.ask(passage=_numbered(read), question=question),
            [Source(*one, was_read=one in shown) for one in sources],
            grammar=None if read else f'start: "{NOT_FOUND}"',
        )

    def cite(self, answer: str, sources: Sequence[Source]) -> list[Source]:
        cited = int(found[1]) if (found := CITATION.search(answer)) else 0
        return [
            source._replace(is_cited=source.was_read and number == cited)
            for number, source in enumerate(sources, 1)
        ]

    def example(self, fields: Fields) -> Example:
        plain = super().example(fields)
        answers = [NOT_FOUND] if plain.declines else plain.answers
        return replace(plain, answers=answers, query=Query({"question": fields.text("question")}))

    def arrange(self, examples: Iterable[Example]) -> Iterator[Example]:
        """Neighbouring passages are each other's distractors.

        All their questions then share one prompt, which is read once.
        """
        chance, earlier = random.Random(0), deque[Example](maxlen=1000)
        for passages in _sets(examples, chance):
            chance.shuffle(passages)
            shown = _numbered(questions[0].passage for questions in passages)
            answered = [
                replace(e, answers=[f"{a} [{number}]" for a in e.answers], evidence=e.answers[0])
                for number, questions in enumerate(passages, 1)
                for e in questions
                if not e.declines
            ]
            unanswerable = [e for questions in passages for e in questions if e.declines]
            # What a search that has failed looks like: a question about something else.
            others = (
                chance.choice(earlier)
                for _ in answered
                if earlier and chance.random() < UNRELATED_SHARE
            )
            unrelated = [
                replace(e, answers=[NOT_FOUND], declines=True)
                for e in others
                if e.evidence not in shown
            ]
            chosen = answered + unrelated + unanswerable
            chance.shuffle(chosen)
            for example in chosen:
                asked = self.ask(passage=shown, question=_question(example))
                yield replace(example, prompt=asked, passage=shown)
            earlier += answered

    def score(self, answer: str, references: Sequence[str]) -> dict[str, float]:
        given, *wanted = (CITATION.sub("", text) or text for text in (answer, *references))
        kind = "unanswerable" if set(wanted) == {NOT_FOUND} else "answerable"
        scores = answer_scores(given, wanted, declining=NOT_FOUND)
        return scores | {f"declined_{kind}": 100.0 * (answer == NOT_FOUND)}


def _question(example: Example) -> str:
    return example.query.inputs["question"] if example.query else ""


def _sets(examples: Iterable[Example], chance: random.Random) -> Iterator[list[list[Example]]]:
    """The examples of a few passages at a time, passage by passage."""
    by_passage = defaultdict(list)
    for example in examples:
        by_passage[example.passage].append(example)
    passages: list[list[Example]] = []
    size, characters = chance.choice(SET_SIZES), 0
    for text, questions in by_passage.items():
        if passages and (len(passages) == size or characters + len(text) > SET_CHARS):
            yield passages
            passages, size, characters = [], chance.choice(SET_SIZES), 0
        passages.append(questions)
        characters += len(text)
    if passages:
        yield passages
