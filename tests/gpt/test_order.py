from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from gpt.data.batches import Row, split_evenly
from gpt.data.order import shuffled
from gpt.data.shards import Corpus, Split, TokenStream
from gpt.data.windows import WindowFeed, covering_windows
from tests.helpers import ASCII


def counting(start, stop, pieces=3):
    return TokenStream(np.array_split(np.arange(start, stop, dtype=np.uint32), pieces))


def feed_of(*splits, seed=0, batch_tokens=40):
    return WindowFeed(Corpus(list(splits), ASCII, ""), 8, batch_tokens, None, seed)


def starts(feed, steps):
    return [int(row.tokens[0]) for step in steps for row in feed.rows(step)]


@given(st.integers(1, 3000), st.integers(0, 2**62))
def test_the_shuffle_is_a_permutation(size, seed):
    assert sorted(shuffled(np.arange(size), size, seed)) == list(range(size))


def test_the_shuffle_is_thorough_and_never_changes():
    assert abs(np.corrcoef(np.arange(10_000), shuffled(np.arange(10_000), 10_000, 1))[0, 1]) < 0.03
    # A stored run resumes by this order.
    assert shuffled(np.arange(4), 10**10, 0).tolist() == [
        6084259238,
        3418919473,
        6612759689,
        1909497134,
    ]


def test_each_epoch_has_every_window_once_in_an_order_of_seed_and_step():
    split = Split(counting(0, 801), counting(0, 20), 1)
    first = starts(feed_of(split), range(20))
    assert sorted(first) == list(range(0, 800, 8)) != first
    assert starts(feed_of(split), [7]) == first[35:40]
    assert starts(feed_of(split, batch_tokens=80), range(10)) == first
    second = starts(feed_of(split), range(20, 40))
    assert len(set(second)) == 100
    assert second != first != starts(feed_of(split, seed=1), range(20))


def test_sources_mix_by_weight_and_none_repeats_early():
    small, large = (
        Split(counting(0, 2401), counting(0, 99), 3),
        Split(counting(5000, 9000), counting(5000, 5099), 1),
    )
    feed = feed_of(small, large)
    drawn = starts(feed, range(80))
    assert Counter(start < 5000 for start in drawn) == {True: 300, False: 100}
    assert len(set(drawn)) == 400
    assert Counter(row.tokens[0] < 5000 for row in feed.validation) == {True: 13, False: 5}


@given(st.integers(2, 200), st.integers(1, 50), st.integers(1, 9))
def test_validation_predicts_every_token_once(size, context, pieces):
    rows = covering_windows(counting(0, size, pieces), context)
    assert [token for row in rows for token in row.tokens[1:]] == list(range(1, size))


@given(st.lists(st.integers(2, 99), min_size=1), st.integers(1, 9))
def test_dealing_keeps_every_row_and_evens_the_load(lengths, hands):
    dealt = split_evenly([Row(np.zeros(length)) for length in lengths], hands)
    assert sorted(len(row.tokens) for hand in dealt for row in hand) == sorted(lengths)
    loads = [sum(row.length for row in hand) for hand in dealt]
    assert max(loads) - min(loads) < max(lengths)
