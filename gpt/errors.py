"""The ways in which a command ends early without a traceback."""


class GraftError(Exception):
    """A problem that the user can fix. The message is one line and names the cause."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run, after a checkpoint."""

    def __init__(self, signal_number: int) -> None:
        self.signal_number = signal_number
