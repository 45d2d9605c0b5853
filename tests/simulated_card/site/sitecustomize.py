import os

from tests.simulated_card.install import install

install(os.environ["SIMULATED_CARD"])
