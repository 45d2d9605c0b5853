"""Benchmarks that are scored by likelihood, as lm-evaluation-harness scores them."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice, zip_longest
from typing import NamedTuple

import numpy as np

from adapters.evaluation.likelihood import Likelihood, likelihoods, mean_with_error, with_perplexity
from adapters.evaluation.questions import ARC, LAST_WORD, MMLU, MULTIPLE_CHOICE, Layout, Question
from gpt.data.batches import Row
from gpt.errors import GraftError
from gpt.generate.request import continuation_prompt
from gpt.model.transformer import GPT
from gpt.notes import note, progress_bar
from gpt.tokenizer import Tokenizer

SHOTS_SEED = 1234
"""The harness's, so that a question gets the solved examples that it gets there."""
QUESTIONS_AT_ONCE = 512
"""With their shots, all of a benchmark's rows would take gigabytes."""

Scored = Sequence[tuple[Question, list[Likelihood]]]


def _last_word_metrics(scored: Scored) -> dict[str, float]:
    """The perplexity is that of whole words."""
    accuracy = mean_with_error("accuracy", [100.0 * word.is_greedy for _, (word,) in scored])
    loss = mean_with_error("loss", [-word.log_probability for _, (word,) in scored])
    return accuracy | with_perplexity(loss)


def _choice_metrics(scored: Scored) -> dict[str, float]:
    """`accuracy` takes the likeliest choice by character, `raw_accuracy` the likeliest whole."""
    by_character, whole = [], []
    for question, found in scored:
        chances = np.array([choice.log_probability for choice in found])
        lengths = np.array([max(1, len(choice)) for choice in question.choices])
        by_character.append(100.0 * int((chances / lengths).argmax() == question.gold))
        whole.append(100.0 * int(chances.argmax() == question.gold))
    return mean_with_error("accuracy", by_character) | mean_with_error("raw_accuracy", whole)


def _rows(tokenizer: Tokenizer, question: Question) -> Iterator[Row]:
    """A choice is encoded as one text with the query, and gets the spaces between them."""
    start = question.query
    given = continuation_prompt(tokenizer, start.rstrip())
    for choice in question.choices:
        if start.strip():
            tokens = continuation_prompt(tokenizer, f"{start} {choice}")
        else:
            tokens = given + tokenizer.encode(f" {choice}")
        is_choice = np.arange(len(tokens)) >= min(len(given), len(tokens) - 1)
        yield Row(np.array(tokens, np.uint32), is_choice)


def score_choices(model: GPT, tokenizer: Tokenizer, questions: Sequence[Question]) -> Scored:
    """What rows begin with alike, such as their shots, is shared as it is computed."""
    scored, cut, kept = [], 0, slice(-model.shape.context - 1, None)
    with progress_bar(len(questions), "questions") as bar:
        for start in range(0, len(questions), QUESTIONS_AT_ONCE):
            some = questions[start : start + QUESTIONS_AT_ONCE]
            whole = [list(_rows(tokenizer, question)) for question in some]
            cut += sum(max(row.length for row in rows) > model.shape.context for rows in whole)
            rows = [
                Row(row.tokens[kept], np.append(False, row.scored)[kept]) for row in chain(*whole)
            ]
            found = iter(likelihoods(model, rows))
            scored += [(question, list(islice(found, len(question.choices)))) for question in some]
            bar.update(len(some))
    if cut:
        note(
            f"{cut:,} questions lost their start to fit the model's {model.shape.context:,} tokens"
        )
    return scored


def _by_preface(questions: Iterable[Question]) -> dict[str, list[Question]]:
    groups = defaultdict(list)
    for question in questions:
        groups[question.preface].append(question)
    return groups


class Benchmark(NamedTuple):
    layout: Layout
    data: str | None = None
    shots_from: str | None = None
    """With none, the shots are other questions of the data."""
    metrics: Callable[[Scored], dict[str, float]] = _choice_metrics
    has_subjects: bool = False
    """Then a limit takes from each in turn, and the shots are the subject's first."""
    draws_spare: bool = False
    """As the harness does for it. A spare shot is for when the question itself is drawn."""

    def questions(
        self,
        source: str,
        limit: int | None = None,
        columns: Mapping[str, str | None] | None = None,
        shots: int = 0,
        shots_from: str | None = None,
    ) -> list[Question]:
        """Each query is a whole prompt."""
        read = self.layout.read(source, columns or {})
        if self.has_subjects and limit:
            in_turn = filter(None, chain(*zip_longest(*_by_preface(read).values())))
            read = chain(*_by_preface(islice(in_turn, limit)).values())
        if not (questions := list(islice(read, limit))):
            raise GraftError(f"{source} has no records")
        pool = shots_from or self.shots_from or source
        its_columns = {} if pool == self.shots_from else columns or {}
        solved = _by_preface(self.layout.read(pool, its_columns) if shots else ())
        chance = random.Random(SHOTS_SEED)
        wanted = shots and shots + (self.draws_spare or pool == source)

        def with_shots(question: Question) -> Question:
            if len(offered := solved[question.preface]) < wanted:
                raise GraftError(
                    f"{pool} has too few examples for {shots} shots: "
                    "lower --shots, or give --shots-from"
                )
            drawn = offered[:wanted] if self.has_subjects else chance.sample(offered, wanted)
            others = [shot.solved for shot in drawn if pool != source or shot != question][:shots]
            return question._replace(query="".join([question.preface, *others, question.query]))

        return list(map(with_shots, questions))

    def score(
        self, model: GPT, tokenizer: Tokenizer, questions: Sequence[Question]
    ) -> dict[str, float]:
        scored = score_choices(model, tokenizer, questions)
        return {"examples": len(scored)} | self.metrics(scored)


BENCHMARKS = {
    "lambada": Benchmark(
        LAST_WORD, "hf:EleutherAI/lambada_openai/default@test", metrics=_last_word_metrics
    ),
    "hellaswag": Benchmark(
        MULTIPLE_CHOICE,
        "hf:Rowan/hellaswag@validation",
        "hf:Rowan/hellaswag@train",
        draws_spare=True,
    ),
    "mmlu": Benchmark(MMLU, "hf:cais/mmlu/all@test", "hf:cais/mmlu/all@dev", has_subjects=True),
    "arc_easy": Benchmark(
        ARC, "hf:allenai/ai2_arc/ARC-Easy@test", "hf:allenai/ai2_arc/ARC-Easy@train"
    ),
    "arc_challenge": Benchmark(
        ARC, "hf:allenai/ai2_arc/ARC-Challenge@test", "hf:allenai/ai2_arc/ARC-Challenge@train"
    ),
    "multiple-choice": Benchmark(MULTIPLE_CHOICE),
}
