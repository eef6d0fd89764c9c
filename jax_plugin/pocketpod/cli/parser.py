"""The commands' common arguments, and their parser, which suggests a word for a misspelt one."""

import argparse
import shlex
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from pocketpod import config
from pocketpod.errors import did_you_mean

_PYTHON_OPTIONS = ("-u", "-c", "-X", "-W")


def add_settings(parser: argparse._ActionsContainer, names: Iterable[str], **helps: str) -> None:
    """Adds a flag for each of these settings. A text in `helps` replaces that setting's own."""
    for name in names:
        setting = config.SETTINGS[name]
        action = argparse.BooleanOptionalAction if setting.is_switch else "store"
        parser.add_argument(setting.flag, action=action, help=helps.get(name, setting.help))


def add_program(parser: argparse.ArgumentParser) -> None:
    """Adds the program to run, which takes all the words that follow its name."""
    parser.add_argument("-m", dest="is_module", action="store_true", help="the program is a module")
    parser.add_argument("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


class Parser(argparse.ArgumentParser):
    """argparse gives the parsers of the commands this class too."""

    def parse_known_args(  # type: ignore[override]
        self, args: Sequence[str] | None = None, namespace: argparse.Namespace | None = None
    ) -> tuple[argparse.Namespace, list[str]]:
        # argparse would first stumble over what follows from the typo, such as a missing flag.
        self._check_flags(sys.argv[1:] if args is None else args)
        parsed, unknown = super().parse_known_args(args, namespace or argparse.Namespace())
        if unknown:  # argparse would leave these to the top parser, which shows the wrong usage.
            self.error(f"unrecognized arguments: {shlex.join(unknown)}. See {self.prog} --help.")
        return parsed, unknown

    def _check_flags(self, words: Sequence[str]) -> None:
        """Looks at the words that are this parser's, and not at those of a command or a script."""
        flags = self._option_string_actions
        has_rest = any(a.nargs in (argparse.REMAINDER, argparse.PARSER) for a in self._actions)
        is_value = False
        for index, word in enumerate(words):
            flag = word.partition("=")[0]
            if word == "--" or (has_rest and not is_value and not word.startswith("-")):
                return
            is_abbreviation = self.allow_abbrev and any(each.startswith(flag) for each in flags)
            if flag.startswith("-") and flag not in flags and not is_abbreviation:
                self._refuse_flag(flag)
            if flag in flags and flags[flag].nargs == 0:
                self._check_switch(word, words[index + 1 :])
            is_value = word in flags and flags[word].nargs != 0

    def _check_switch(self, word: str, following: Sequence[str]) -> None:
        """Refuses a switch with a value. `--real-time true train.py` would run /bin/true."""
        flag, has_value, _ = word.partition("=")
        is_before_value = len(following) > 1 and following[0].lower() in config.SWITCH_VALUES
        spellings = [s for s in self._option_string_actions[flag].option_strings if s[1] == "-"]
        if spellings and (has_value or is_before_value):
            self.error(f"{flag} takes no value. Write only {' or '.join(spellings)}.")

    def _refuse_flag(self, flag: str) -> None:
        """Exits if there is advice to give, and otherwise leaves the word to argparse."""
        flags = self._option_string_actions
        if "-m" in flags and flag in _PYTHON_OPTIONS:
            self.error(
                f"there is no flag {flag}. For Python's own options, put python before them."
            )
        meant = config.GUESSES.get(flag.lstrip("-").replace("-", "_"))
        if meant and f"--{meant[0]}" in flags:
            self.error(f"there is no flag {flag}. Did you mean '--{' '.join(meant)}'?")
        names = [each[2:] for each in flags if each.startswith("--")]
        if advice := did_you_mean(flag.lstrip("-"), names, prefix="--"):
            self.error(f"there is no flag {flag}.{advice}")
        for commands in self._actions:
            if isinstance(commands, argparse._SubParsersAction):
                for name, command in commands.choices.items():
                    if flag in command._option_string_actions:
                        self.error(
                            f"put {flag} after the command, as in: {self.prog} {name} {flag}"
                        )

    def _check_value(self, action: argparse.Action, value: Any) -> None:
        if action.choices is None or value in action.choices:
            return
        known = [*map(str, action.choices)]
        advice = did_you_mean(str(value), known)
        if action.nargs == argparse.PARSER and f"--{value}" in self._option_string_actions:
            advice = f" Did you mean '--{value}'?"
        elif action.nargs == argparse.PARSER and not advice:
            advice = f" To run a program, write: {self.prog} run {value}"
        message = f"{value!r:.100} is not one of {', '.join(known)}.{advice}"
        raise argparse.ArgumentError(action, message)
