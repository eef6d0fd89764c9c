"""Reads the manual's pages, and runs their code blocks as a reader would.

A block is run according to its language. The blocks of one page share a folder and a namespace.

    console   Each `$ command` is run, and must print what follows it. It must exit with 0, unless
              the next command is `echo $?`.
    sh        Each command is run, and must exit with 0.
    python    It is saved if its first line is a file name, such as `# train.py`, and else executed.
    pycon     It is run as a doctest.
    diff      It is applied to the saved file that its first line names, such as `--- train.py`.

In output, `...` stands for any text within a line, or on a line of its own for any lines.

A block that follows the comment `<!-- not run: the reason -->` is only parsed.
"""

import ast
import dataclasses
import doctest
import os
import re
import shlex
import subprocess
import sys

import pytest
import yaml
from markdown_it import MarkdownIt

from pocketpod import cli
from tests import support

_NOT_RUN = re.compile(r"<!-- not run: \S.*-->\s*")
_FILE_NAME = re.compile(r"# (\w+\.py)\n")
_POCKETPOD_COMMAND = re.compile(r"^(?:\$ |\s*- run: )?(?:\w+=\S+ )*pocketpod (.*)", re.MULTILINE)
_PROGRAMS = {
    "python": [sys.executable],
    "pocketpod": [sys.executable, "-m", "pocketpod"],
    "pytest": [sys.executable, "-m", "pytest"],
}


@dataclasses.dataclass(frozen=True)
class Block:
    language: str
    text: str
    place: str
    is_run: bool


class Page:
    def __init__(self, path):
        self.path = path
        self._tokens = MarkdownIt().enable("table").parse(path.read_text())

    def blocks(self):
        blocks, is_run = [], True
        for token in self._tokens:
            if token.type in ("fence", "code_block"):
                place = f"{self.path.name}:{token.map[0] + 1}"
                blocks.append(Block(token.info, token.content, place, is_run))
            is_run = not (token.type == "html_block" and _NOT_RUN.fullmatch(token.content))
        return blocks

    def code_spans(self):
        return [token.content for token in self._inline_tokens() if token.type == "code_inline"]

    def anchors(self):
        """Returns the anchors that GitHub gives to the page's headings."""
        headings = [
            self._tokens[index + 1].content
            for index, token in enumerate(self._tokens)
            if token.type == "heading_open"
        ]
        return {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings}

    def relative_links(self):
        links = [token.attrGet("href") or token.attrGet("src") for token in self._inline_tokens()]
        return [link for link in links if link and "://" not in link]

    def broken_links(self):
        return [link for link in self.relative_links() if not self._resolves(link)]

    def _resolves(self, link):
        name, _, anchor = link.partition("#")
        target = self.path.parent / name if name else self.path
        return target.exists() and (not anchor or anchor in Page(target).anchors())

    def _inline_tokens(self):
        return [child for token in self._tokens for child in token.children or ()]


def parse(block):
    """Raises if the block has bad syntax, or a `pocketpod` command that would be refused."""
    text = block.text.replace("\\\n", "")
    if block.language == "python":
        ast.parse(block.text, block.place)
    elif block.language == "pycon":
        for example in doctest.DocTestParser().get_examples(block.text):
            ast.parse(example.source, block.place)
    elif block.language == "yaml":
        list(yaml.safe_load_all(block.text))
    elif block.language == "sh":
        subprocess.run(["bash", "-n"], input=block.text, text=True, check=True)
    for arguments in _POCKETPOD_COMMAND.findall(text):
        try:
            cli._parser().parse_args(shlex.split(arguments, comments=True))
        except SystemExit as stop:  # argparse also exits after --help and --version.
            if stop.code:
                pytest.fail(f"{block.place}: `pocketpod {arguments}` is not a valid command.")


def run(page, folder):
    """Runs the page's blocks in order in `folder`, and fails at the first that is untrue."""
    (folder / "examples").symlink_to(support.ROOT / "examples")
    session = _Session(folder)
    for block in page.blocks():
        if block.is_run:
            session.run(block)
    if session.unused_files:
        pytest.fail(f"{page.path.name}: no command uses {sorted(session.unused_files)}.")


def matches(shown, printed):
    """Returns whether `printed` is the output `shown`, apart from ellipses and spacing."""
    pattern = "".join(
        r"(?:.*\n)*?" if line == "..." else ".*".join(map(re.escape, line.split("..."))) + "\n"
        for line in _lines(shown)
    )
    return re.fullmatch(pattern, "".join(f"{line}\n" for line in _lines(printed))) is not None


def _lines(text):
    return [" ".join(line.split()) for line in text.splitlines() if line.strip()]


class _OutputChecker(doctest.OutputChecker):
    def check_output(self, want, got, optionflags):
        return matches(want, got)


class _Session:
    """What a reader has after following a page up to some block."""

    def __init__(self, folder):
        self.unused_files = set()
        self._folder = folder
        self._namespace = {"__name__": "__main__"}

    def run(self, block):
        runners = {
            "console": self._run_console,
            "diff": self._apply_diff,
            "pycon": self._run_doctest,
            "python": self._run_python,
            "sh": self._run_shell,
        }
        if block.language not in runners:
            pytest.fail(f"{block.place}: this block cannot be run. Mark it <!-- not run: why -->.")
        runners[block.language](block)

    def _run_python(self, block):
        if name := _FILE_NAME.match(block.text):
            (self._folder / name[1]).write_text(block.text)
            self.unused_files.add(name[1])
        else:
            exec(compile(block.text, block.place, "exec"), self._namespace)

    def _run_doctest(self, block):
        test = doctest.DocTestParser().get_doctest(block.text, {}, block.place, None, None)
        test.globs = self._namespace  # A DocTest would otherwise work on a copy.
        messages = []
        runner = doctest.DocTestRunner(_OutputChecker(), verbose=False)
        if runner.run(test, out=messages.append, clear_globs=False).failed or not test.examples:
            pytest.fail(f"{block.place}: the doctest failed.\n{''.join(messages)}", pytrace=False)

    def _apply_diff(self, block):
        header, *lines = block.text.splitlines(keepends=True)
        path = self._folder / header.removeprefix("--- ").strip()
        before = "".join(line[1:] for line in lines if not line.startswith("+"))
        after = "".join(line[1:] for line in lines if not line.startswith("-"))
        if path.read_text().count(before) != 1:
            pytest.fail(f"{block.place}: the diff does not apply to {path.name}.")
        path.write_text(path.read_text().replace(before, after))
        self.unused_files.add(path.name)

    def _run_shell(self, block):
        for command in _lines(block.text.replace("\\\n", "")):
            self._check_command(block, command, "...", 0)

    def _run_console(self, block):
        before, *steps = re.split(r"^\$ ", block.text.replace("\\\n", ""), flags=re.MULTILINE)
        if before:
            pytest.fail(f"{block.place}: a console block must start with a command.")
        while steps:
            command, _, shown = steps.pop(0).partition("\n")
            shows_code = steps and steps[0].startswith("echo $?\n")
            code = int(steps.pop(0).split()[-1]) if shows_code else 0
            self._check_command(block, command, shown, code)

    def _check_command(self, block, command, shown, code):
        words = shlex.split(command, comments=True)
        variables = {"JAX_PLATFORMS": None, "PYTHONUNBUFFERED": "1", "COLUMNS": "100"}
        variables["PATH"] = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
        while "=" in words[0]:
            name, _, value = words.pop(0).partition("=")
            variables[name] = value
        if words[0] not in _PROGRAMS:
            pytest.fail(f"{block.place}: {words[0]} cannot be run. Mark it <!-- not run: why -->.")
        # A terminal shows both streams as one.
        merged = ["sh", "-c", 'exec "$@" 2>&1', "sh", *_PROGRAMS[words[0]]]
        result = support.python(*words[1:], command=merged, cwd=self._folder, **variables)
        printed = result.stdout.replace(f"{self._folder}/", "")
        if result.returncode != code or not matches(shown, printed):
            pytest.fail(
                f"{block.place}: `{command}` should exit with {code} and print:\n{shown}\n"
                f"It exited with {result.returncode} and printed:\n{printed}",
                pytrace=False,
            )
        self.unused_files.difference_update(words)
