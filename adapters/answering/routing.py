"""`auto`: which adapter a text is meant for, by naive Bayes over counts that each one brings.

The form of a text (its length, how it opens and ends, a task's cue words) says what is wanted.
Its words say little about that, since any subject can be summarized; they mostly choose between
adapters of one task. No count depends on another adapter, so a new one simply joins.
"""

import random
import re
import zlib
from bisect import bisect
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field

from adapters.manifest import ROUTING_FILE
from adapters.tasks import Example, Task, load_task
from adapters.tasks.parsing.questions import SIGN_OFF_CHARS, find_question, is_spoken
from gpt.storage.files import read_record, write_versioned

FORMAT_VERSION = 1
MAX_EXAMPLES = 5000
LENGTHS = (100, 200, 350)
"""In characters."""
FORMS = (len(LENGTHS) + 1, 4, 4)
FORM_COUNT = int(np.prod(FORMS))
EDGE_CHARS = 160
BUCKETS, MIN_TEXTS = 1024, 5
"""Words are hashed into few buckets, and rare ones forgotten, so no text can be read back."""
STRAY_CUE = 0.01
"""How often a text has the cue of a task that it is not meant for."""
WORDS_FOR_TASK, WORDS_FOR_ADAPTER = 2, 20
"""How many average words of a text count as evidence."""
SURE = 0.6
Count = Annotated[int, Field(ge=0, lt=2**32)]
FormCounts = Annotated[list[Count], Field(min_length=FORM_COUNT, max_length=FORM_COUNT)]

_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|\n+")


def _form(text: str) -> tuple[int, int, int]:
    head, tail = text[:EDGE_CHARS], text[-EDGE_CHARS:]
    first = _SENTENCE_END.split(head)[0]
    is_heading = "\n\n" in head and len(first) + 2 >= head.index("\n\n")
    opening = 2 if is_heading else 3 if ":" in first else 0
    ending = 3 if tail.endswith(":") else 2 if "\n\n" in tail else 0
    if (question := find_question(text)) and not is_spoken(text, question):
        closes = question.stop >= len(text) - SIGN_OFF_CHARS
        opening, ending = int(question.start == 0 or not closes), int(closes)
    return bisect(LENGTHS, len(text)), opening, ending


def _has_cue(task: Task, text: str) -> bool:
    edges = text[:EDGE_CHARS], text[-EDGE_CHARS:]
    return any(re.search(task.cue, edge, re.IGNORECASE) for edge in edges) if task.cue else False


def _buckets(text: str) -> list[int]:
    words = set(re.findall(r"\w+", text[:2000].lower()))
    return [zlib.crc32(word.encode(errors="replace")) % BUCKETS for word in words]


@dataclass(frozen=True)
class Profile:
    """What an adapter's prompts look like when people type them."""

    forms: FormCounts
    cued_forms: FormCounts
    """Those of the texts that have the task's cue, which `forms` leaves out."""
    words: Annotated[list[Count], Field(min_length=BUCKETS, max_length=BUCKETS)]

    @classmethod
    def of(cls, task: Task, examples: Iterable[Example]) -> Self:
        chance, everything = random.Random(0), [e for e in examples if not e.is_plain_text]
        forms, words = np.zeros((2, *FORMS), int), np.zeros(BUCKETS, int)
        for example in chance.sample(everything, min(len(everything), MAX_EXAMPLES)):
            text = example.questions[0]
            if task.phrasings:
                inputs = example.query.inputs if example.query else task.parse(text)
                stripped = {name: value.strip() for name, value in inputs.items()}
                text = chance.choice(task.phrasings).format_map(stripped)
            forms[int(_has_cue(task, text)), *_form(text)] += 1
            words[_buckets(text)] += 1
        plain, cued = forms.reshape(2, -1).tolist()
        return cls(plain, cued, np.where(words < MIN_TEXTS, 0, words).tolist())

    def write(self, folder: Path) -> None:
        write_versioned(folder / ROUTING_FILE, FORMAT_VERSION, asdict(self))


def read_profile(folder: Path) -> Profile | None:
    path = folder / ROUTING_FILE
    return read_record(path, FORMAT_VERSION, Profile) if path.exists() else None


class Route(NamedTuple):
    name: str
    confidence: float
    """In the likeliest adapter, which is not the one named if this is a fallback."""
    is_fallback: bool = False


def _log_shares(counts: ArrayLike, smoothing: float) -> np.ndarray:
    """Each row's shares, with the fraction `smoothing` spread evenly over all."""
    table = np.array(counts, dtype=float)
    shares = table / table.sum(1, keepdims=True).clip(min=1)
    return np.log((1 - smoothing) * shares + smoothing / table.shape[1])


def _softmax(scores: np.ndarray) -> np.ndarray:
    weights = np.exp(scores - scores.max())
    return weights / weights.sum()


class Router:
    def __init__(self, profiles: Mapping[str, tuple[str, Profile]], fallback: str) -> None:
        """`profiles` holds each adapter's task and profile."""
        self.names, self.fallback = list(profiles), fallback
        self.tasks = np.array([task for task, _ in profiles.values()] + [""])
        # A last row, which expects nothing in particular, wins the texts that fit no adapter.
        anything = Profile([1] * FORM_COUNT, [0] * FORM_COUNT, [1] * BUCKETS)
        known = [profile for _, profile in profiles.values()] + [anything]
        self.words = _log_shares([profile.words for profile in known], 0.2)
        plain, cued = [p.forms for p in known], [p.cued_forms for p in known]
        share = np.sum(cued, 1) / (np.sum(cued, 1) + np.sum(plain, 1)).clip(min=1)
        share = share.clip(STRAY_CUE, 0.9)[:, None]
        self.plain = _log_shares(plain, 0.03) + np.log(1 - share)
        # A cue counts for as much as it is rare elsewhere, in any form of a likely length.
        by_length = np.reshape(cued, (len(known), FORMS[0], -1))
        blurred = (by_length + 2 * by_length.mean(2, keepdims=True)).reshape(len(known), -1)
        self.cued = _log_shares(blurred, 0.01) + np.log(share / STRAY_CUE)

    def route(self, text: str) -> Route:
        text, buckets = text.strip(), _buckets(text)
        per_word = self.words[:, buckets].sum(1) / max(1, len(buckets))
        cues = [bool(name) and _has_cue(load_task(str(name)), text) for name in self.tasks]
        form = np.ravel_multi_index(_form(text), FORMS)
        scores = np.where(cues, self.cued[:, form], self.plain[:, form]) + WORDS_FOR_TASK * per_word
        scores[-1] -= 2
        tasks = list(dict.fromkeys(self.tasks))
        chances = _softmax(np.array([scores[self.tasks == task].max() for task in tasks]))
        best = int(chances[:-1].argmax()) if self.names else 0
        if not self.names or chances[best] < SURE:
            return Route(self.fallback, float(chances[best]) * bool(self.names), is_fallback=True)
        rivals = np.flatnonzero(self.tasks == tasks[best])
        among = _softmax(WORDS_FOR_ADAPTER * per_word[rivals])
        return Route(self.names[rivals[among.argmax()]], float(chances[best] * among.max()))
