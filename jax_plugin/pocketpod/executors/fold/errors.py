"""The two ways in which folding gives up."""


class Unfoldable(Exception):
    """The program has an op that needs real devices beside each other. The text names it."""


class NoGlobalView(Exception):
    """What the program does depends on how it is partitioned, so global arrays cannot tell."""
