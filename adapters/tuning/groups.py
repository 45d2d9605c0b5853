"""Which examples belong together, and so are split and sampled as one."""

import heapq
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from statistics import median
from typing import TypeVar

from adapters.tasks import Example
from adapters.tasks.base import folded
from gpt.data.order import draw

T = TypeVar("T")
COMMON_SHARE, COMMON_EXAMPLES = 0.05, 5
"""Only what so much of the data shares can be a placeholder or a stock opening."""
PLACEHOLDER_WORDS, PLACEHOLDER_CHARS = 4, 32
BOILERPLATE_CHARS = 100
"""A text that most examples share is no passage up to this length."""
STOCK_OPENING_SHARE = 0.1
"""Chats that open with one long request are kept together up to this share."""
SURVEYED = 5000
"""How many examples of a large file tell what is common in it."""
SPARE = 1000
"""Examples are drawn beyond a limit, for those that turn out unusable."""


class Grouping:
    """An example's passage or opening, unless that says nothing about it, as "N/A" and "Hi" do."""

    def __init__(self, examples: Sequence[Example], groups: Sequence[str]) -> None:
        """From all the examples or a fair sample, each with its own `group`."""
        least = max(COMMON_EXAMPLES, COMMON_SHARE * len(examples))
        counts = Counter(groups)
        members: dict[str, list[Example]] = defaultdict(list)
        for example, group in zip(examples, groups, strict=True):
            if counts[group] >= least:
                members[group].append(example)
        typical = median(counts.values()) if members else 0
        self.common = {
            group
            for group, sharing in members.items()
            if _says_nothing(group, sharing, len(examples), typical)
        }
        closer = Counter(key for g in self.common for e in members[g] for key in set(_closer(e)))
        self.common |= {key for key, count in closer.items() if count >= least}

    def refine(self, example: Example, group: str) -> str:
        if group in self.common:
            for group in _closer(example):
                if group not in self.common:
                    break
        return group


def _closer(example: Example) -> Iterator[str]:
    """Ever more of what it asks."""
    asked = ""
    for question in example.questions:
        yield (asked := folded(f"{asked} {question.removesuffix(example.passage)}"))
    if example.prompt:
        yield folded(" ".join(content for _, content in example.prompt))


def _says_nothing(text: str, sharing: Sequence[Example], total: int, typical: float) -> bool:
    """Of a common passage or opening. `typical` is the size of most groups."""
    is_short = len(text.split()) <= PLACEHOLDER_WORDS and len(text) <= PLACEHOLDER_CHARS
    if not sharing[0].passage:
        return is_short or len(sharing) > STOCK_OPENING_SHARE * total
    answers = (folded(example.answers[0]) for example in sharing)
    if 2 * sum(len(answer) > 3 and answer in text for answer in answers) > len(sharing):
        return False  # the answers come from it; shorter ones, such as "A", are there by chance
    if 2 * len(sharing) > total:
        return len(text) <= BOILERPLATE_CHARS
    return is_short and len(sharing) > min(4 * typical, total / 4)


def groups_of(examples: Sequence[Example]) -> list[str]:
    """Each one's group. Copies of an example in two layouts get the same."""
    groups = [example.group for example in examples]
    groups = list(map(Grouping(examples, groups).refine, examples, groups))
    if len({bool(example.passage) for example in examples}) == 1:
        return groups
    # One layout gives the passage a column, and another has it inside the message.
    asked = [hash(folded(" ".join(example.questions))) for example in examples]
    with_passage = {a: g for a, g, e in zip(asked, groups, examples, strict=True) if e.passage}
    joined: dict[str, str] = {}

    def root(group: str) -> str:
        while group in joined:
            joined[group] = joined.get(joined[group], joined[group])
            group = joined[group]
        return group

    for key, group in zip(asked, groups, strict=True):
        if key in with_passage and (own := root(group)) != (other := root(with_passage[key])):
            joined[own] = other
    return list(map(root, groups))


def sample_groups(
    read: Callable[[], Iterable[Example]],
    screen: Callable[[Iterable[Example]], Iterable[tuple[Example, T]]],
    limit: int,
    seed: int,
) -> list[tuple[Example, T]]:
    """Up to `limit` of the examples that pass `screen`, by whole groups and in the order of `read`.

    Only about `limit` examples are ever held. So the data is read again if it turns out to have
    placeholders, or if too few of those drawn pass.
    """
    reservoir, size = _Reservoir(seed), limit + limit // 4 + SPARE

    def rank(example: Example) -> int:
        return draw(seed, "sample", grouping.refine(example, example.group))

    def lowest(examples: Iterable[Example]) -> list[tuple[int, int, Example]]:
        return heapq.nsmallest(size, ((rank(e), index, e) for index, e in enumerate(examples)))

    grouping = Grouping([], [])
    drawn = lowest(map(reservoir.offer, read()))
    grouping = Grouping(reservoir.kept, [example.group for example in reservoir.kept])
    if grouping.common:
        drawn = lowest(read())
    while True:
        is_all = size >= reservoir.offered
        if not is_all and drawn[0][0] != (last := drawn[-1][0]):  # which may have more examples
            drawn = [entry for entry in drawn if entry[0] != last]
        usable = list(screen(example for _, _, example in sorted(drawn, key=lambda e: e[1])))
        if len(usable) >= limit or is_all:
            return _whole_groups(usable, [rank(example) for example, _ in usable], limit)
        size *= 3
        drawn = lowest(read())


class _Reservoir:
    """A fair sample of the examples that pass through it."""

    def __init__(self, seed: int) -> None:
        self.kept: list[Example] = []
        self.offered, self._chance = 0, random.Random(seed)

    def offer(self, example: Example) -> Example:
        self.offered += 1
        if len(self.kept) < SURVEYED:
            self.kept.append(example)
        elif (place := int(self._chance.random() * self.offered)) < SURVEYED:
            self.kept[place] = example
        return example


def _whole_groups(items: Sequence[T], ranks: Sequence[int], limit: int) -> list[T]:
    """A group is cut only if whole ones would leave over half of the limit unused."""
    taken: list[int] = []
    passed_over: list[int] = []
    for _, indices in groupby(sorted(range(len(items)), key=ranks.__getitem__), ranks.__getitem__):
        group = list(indices)
        (taken if len(taken) + len(group) <= limit else passed_over).extend(group)
    if 2 * len(taken) < limit:
        taken += passed_over[: limit - len(taken)]
    return [items[index] for index in sorted(taken)]
