"""The two ways in which folding gives up."""


class Unfoldable(Exception):
    """The program cannot run on one device. The message names the op or the other cause."""


class NeedsPartitioning(Exception):
    """The program's behaviour depends on its partitioning, so global arrays cannot express it."""
