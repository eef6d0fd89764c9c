"""The two ways in which folding gives up."""


class Unfoldable(Exception):
    """The program has an op that needs its devices to run concurrently. The message names it."""


class NoGlobalView(Exception):
    """The program's behaviour depends on its partitioning, so global arrays cannot express it."""
