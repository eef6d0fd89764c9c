"""Turns the words that follow `pocketpod run` into a command that can be started."""

import argparse
import contextlib
import dataclasses
import itertools
import os
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from importlib.machinery import PathFinder
from pathlib import Path

from pocketpod import config
from pocketpod.analysis import findings
from pocketpod.errors import did_you_mean

CANNOT_EXECUTE = 126
"""The exit code for a program that the system refuses to start. Shells use the same."""

_PYTHON = re.compile(r"python(?:\d+(?:\.\d+)?[dmt]*)?")
_PYTHON_SUFFIXES = (".py", ".pyc", ".pyw", ".pyz")
_SHELL_SUFFIXES = (".sh", ".bash")
_HEAD_BYTES, _SOURCE_BYTES = 4096, 1 << 20
# So many programs have these flags that only a script's own text can show that it lacks them.
_COMMON_FLAGS = ("--quiet", "--timeout", "--json")


@dataclasses.dataclass(frozen=True)
class PythonProgram:
    """A command line of Python's, split where the interpreter's own options end."""

    interpreter: Sequence[str]
    """The executable and its options."""
    kind: str
    """What Python runs: "-m" for a module, "-c" for code, or "--" for a script or stdin."""
    arguments: Sequence[str]
    """The module, the code or the script, and then its arguments."""

    @property
    def is_from_stdin(self) -> bool:
        return not self.arguments or (self.kind, self.arguments[0]) == ("--", "-")


@dataclasses.dataclass(frozen=True)
class Command:
    words: Sequence[str]
    """The command as the user has typed it."""
    argv: Sequence[str]
    """The path of the executable, and its arguments."""
    python: PythonProgram | None
    """The command as Python reads it, or None for another program, such as a shell script."""
    is_script: bool = False
    """Whether the user has named a Python script, and not a tool that may start one."""

    @property
    def is_in_our_environment(self) -> bool:
        return bool(self.python) and Path(self.argv[0]).parent == Path(sys.executable).parent


def parse(words: Sequence[str], *, is_module: bool = False) -> Command:
    """Returns the command for a script, a module or any other program, with its arguments.

    A Python script or a module runs in pocketpod's own Python. Any other name is looked up in
    `search_path`, and then in the working directory.

    Raises:
        SettingError: if there is no such program, or if it cannot be started.
    """
    words = words[1:] if [*words[:1]] == ["--"] else words
    if not words:
        raise config.SettingError("name a script, a command, or a module after -m.")
    name, *arguments = words
    if is_module:
        return _in_python(["-m", *words], [sys.executable, "-m", *words])
    if name.endswith(".ipynb"):  # Python would evaluate its JSON, and might exit with 0.
        raise config.SettingError(f"{name!r} is a notebook. Put `jupyter execute` before it.")
    if name == "-" or _is_python_script(name):
        return _in_python(words, [sys.executable, "--", *words])
    path = _find(name)
    if _is_python(path):
        return _in_python(words, [path, *arguments])
    interpreter = _interpreter_of(path)
    if interpreter and _is_python(interpreter[0]):
        argv = [*interpreter, path, *arguments]
        return Command(words, argv, _split(argv))
    if interpreter is None and path.endswith(_SHELL_SUFFIXES):  # Shells run these, but Linux won't.
        return Command(words, [shutil.which("bash") or "/bin/sh", path, *arguments], None)
    return Command(words, [path, *arguments], None)


def search_path() -> str:
    """Returns PATH as it would be if the user had activated pocketpod's environment."""
    folders, ours = os.get_exec_path(), os.path.dirname(sys.executable)
    return os.pathsep.join(folders if ours in folders else [ours, *folders])


def misplaced_flags(
    command: Command, parser: argparse.ArgumentParser, given: argparse.Namespace
) -> str | None:
    """Returns a hint if the program gets flags of `parser` that it probably does not take.

    `given` is what `parser` has parsed. A flag that is there too was repeated on purpose.
    """
    source = _source_of(command)
    is_whole_source = command.is_script and source
    found: dict[str, None] = {}
    words = [*command.words[1:], ""]
    for word, following in itertools.pairwise(words):
        flag, has_value, value = word.partition("=")
        action = parser._option_string_actions.get(flag)
        if not action or not flag.startswith("--") or flag == "--help":
            continue
        is_programs = _defines(source, flag) or (flag in _COMMON_FLAGS and not is_whole_source)
        is_repeated = getattr(given, action.dest) != action.default
        if not (is_programs or is_repeated) and _takes(action, value if has_value else following):
            found[flag] = None
    if not found:
        return None
    verb, them = ("go", "them") if len(found) > 1 else ("goes", "it")
    name = shlex.join(command.words[: 1 + (command.words[0] == "-m")])
    return (
        f"{', '.join(found)} {verb} to the program, and not to pocketpod. "
        f"If you meant {them} for pocketpod, put {them} before {name}."
    )


def _defines(source: str, flag: str) -> bool:
    """Returns whether a script defines the flag, in one of the usual ways."""
    name = flag[2:].replace("-", "_")
    forms = (
        rf"""["']{flag}["'=]""",  # argparse and click
        rf"""DEFINE_\w+\(\s*["']{name}["']""",  # Abseil
        rf"\b{name} ?: ?\w+[^=\n]*=",  # a dataclass's field or a function's parameter
        rf"{flag}(=\*)?[|)]",  # a shell's `case`
    )
    return re.search("|".join(forms), source) is not None


def _takes(action: argparse.Action, value: str) -> bool:
    """Returns False for a value that shows the flag to be another's, as in `--mode eval`."""
    try:
        return action.dest != "mode" or bool(config.SETTINGS["mode"].parse(value))
    except ValueError:
        return False


def _source_of(command: Command) -> str:
    """Returns the text of the file that the command runs, or nothing for a module or a folder."""
    python = command.python
    if python is None:
        path = shutil.which(command.words[0]) or command.words[0]
    else:
        path = python.arguments[0] if python.kind == "--" and python.arguments else ""
    return _head(path, _SOURCE_BYTES).decode(errors="replace")


def _in_python(words: Sequence[str], argv: Sequence[str]) -> Command:
    return Command(words, argv, _split(argv), is_script=True)


def _split(argv: Sequence[str]) -> PythonProgram:
    """Splits a command line as Python does. Python itself will refuse one that is not valid."""
    interpreter, rest = [argv[0]], [*argv[1:]]
    while rest and rest[0].startswith("-") and rest[0] not in ("-", "--"):
        word = rest.pop(0)
        if found := re.fullmatch(r"-([^-cmWX]*)([cm])(.*)", word, re.DOTALL):
            options, kind, attached = found.groups()
            interpreter += [f"-{options}"] if options else []
            return PythonProgram(interpreter, f"-{kind}", [attached, *rest] if attached else rest)
        interpreter.append(word)
        if rest and re.fullmatch(r"-[^-WX]*[WX]|--check-hash-based-pycs", word):
            interpreter.append(rest.pop(0))
    return PythonProgram(interpreter, "--", rest[1:] if rest[:1] == ["--"] else rest)


def _is_python(path: str) -> bool:
    return path == sys.executable or _PYTHON.fullmatch(os.path.basename(path)) is not None


def _is_python_script(path: str) -> bool:
    """Returns whether the path is for Python to run, which any is unless it shows otherwise."""
    if os.path.isdir(path):
        return any(Path(path).glob("__main__.py*"))
    if not os.path.exists(path) or path.endswith(_SHELL_SUFFIXES):
        return False
    if path.endswith(_PYTHON_SUFFIXES):
        return True
    if not (shebang := _shebang(path)):
        return not _head(path).startswith(b"\x7fELF")
    # A console script lies beside the Python of its environment, which need not be ours.
    is_console_script = Path(shebang[0]).parent.resolve() == Path(path).resolve().parent
    return any(map(_is_python, " ".join(shebang).split())) and not is_console_script


def _find(name: str) -> str:
    """Returns the path of an executable."""
    local = name if os.sep in name else os.path.join(os.curdir, name)
    if path := shutil.which(name, path=search_path()) or shutil.which(local):
        return path
    if os.path.isdir(name):
        raise config.SettingError(f"{name!r} is a folder without a __main__.py.")
    if os.path.exists(name):
        raise config.SettingError(
            f"{name!r} is not executable. Run chmod +x on it, or put its interpreter before it."
        )
    raise config.SettingError(f"there is no script or command {name!r:.200}.{_advice(name)}")


def _advice(name: str) -> str:
    """Returns what the user has probably meant by a program that does not exist."""
    if re.match(r"\w+=", name):
        return " Set variables before `pocketpod`, or put env before them."
    if name.startswith(("\N{EN DASH}", "\N{EM DASH}")):
        return " A flag starts with two hyphens, and this starts with a dash."
    first = name.split(" ")[0]
    if " " in name and (shutil.which(first) or os.path.isfile(first)):
        return " Leave out the quotes, or use sh -c."
    if flag := _flag_that_takes(name):
        return f" Did you mean '{flag} {name}'?"
    folder, file = os.path.split(name)
    neighbours = [each.name for each in Path(folder).glob("*") if each.is_file()]
    if advice := did_you_mean(file, neighbours, prefix=name.removesuffix(file)):
        return advice
    is_module = all(map(str.isidentifier, name.split("."))) and not name.endswith((".py", ".sh"))
    if is_module and ("." in name or PathFinder.find_spec(name)):
        return " Put -m before a module's name."
    return did_you_mean(name, os.listdir(os.path.dirname(sys.executable)))


def _flag_that_takes(value: str) -> str | None:
    if value in findings.CODES:
        return "--fail-on"
    for setting in config.SETTINGS["topology"], config.SETTINGS["mode"]:
        with contextlib.suppress(ValueError):
            setting.parse(value)
            return setting.flag
    return None


def _interpreter_of(path: str) -> list[str] | None:
    """Returns the interpreter that a script's first line names, with its option, if it has one."""
    if not (shebang := _shebang(path)):
        return None
    is_through_env = os.path.basename(shebang[0]) == "env" and len(shebang) > 1
    name = shebang[1] if is_through_env and re.fullmatch(r"[\w.]+\r", shebang[1]) else shebang[0]
    if not shutil.which(name):
        advice = " The file has Windows line endings." if name.endswith("\r") else ""
        raise config.SettingError(
            f"{path!r} asks for the interpreter {name!r}, which is not there.{advice}"
        )
    if is_through_env and _is_python(shebang[1]):
        return [_find(shebang[1])]
    return shebang


def _shebang(path: str) -> list[str]:
    line = os.fsdecode(_head(path).partition(b"\n")[0])
    return re.split(r"[ \t]+", line[2:].strip(" \t"), maxsplit=1) if line.startswith("#!") else []


def _head(path: str, size: int = _HEAD_BYTES) -> bytes:
    # Reading a pipe would leave nothing of it for Python.
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return b""
    with open(path, "rb") as file:
        return file.read(size)
