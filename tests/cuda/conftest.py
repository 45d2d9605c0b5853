import gc
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager

import pytest

from tests.simulated_card.card import card
from tests.simulated_card.install import install


def afresh(function, *arguments):
    gc.collect()
    card.computes = True
    return function(*arguments)


@contextmanager
def process_with(name, absent_ranks=0):
    """Calls functions in a process of its own, since a card cannot be taken out again."""
    spawning = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawning, install, (name, absent_ranks)) as process:
        yield lambda function, *arguments: process.submit(afresh, function, *arguments).result()


@pytest.fixture(scope="session")
def on_card(private_cache):
    with process_with("3080ti") as call:
        yield call


@pytest.fixture(scope="session")
def on_eight_cards(private_cache):
    with process_with("h100", 8) as call:
        yield call
