"""The manual's examples print what it shows, its links resolve, and its reference is complete.

tests/manual.py says how to write a code block so that it is run, or only parsed.
"""

import argparse
import dataclasses
import inspect
import re

import pytest

import pocketpod
from pocketpod import cli, config, testing, transfer
from tests import manual, support

DOCS = support.ROOT / "docs"
README = manual.Page(support.ROOT / "README.md")
PAGES = [README, *map(manual.Page, sorted(DOCS.glob("*.md")))]
# These two pages hold diagrams and build commands, so their blocks are only parsed.
FOR_DEVELOPERS = ("architecture", "development")


def name_of(page):
    return page.path.stem


@pytest.mark.parametrize(
    "page", [page for page in PAGES if name_of(page) not in FOR_DEVELOPERS], ids=name_of
)
def test_the_examples_print_what_the_page_shows(page, tmp_path):
    manual.run(page, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_code_block_parses(page):
    for block in page.blocks():
        manual.parse(block)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_link_resolves(page):
    assert page.broken_links() == []


def test_the_changelogs_links_resolve():
    assert manual.Page(support.ROOT / "CHANGELOG.md").broken_links() == []


def test_the_readme_links_to_every_page():
    assert {f"docs/{page.path.name}" for page in PAGES[1:]} <= set(README.relative_links())


def missing_from_the_reference(names):
    assert names
    code = " ".join(manual.Page(DOCS / "reference.md").code_spans())
    return sorted(set(names) - set(re.findall(r"[\w-]+", code)))


def flags_of(parser):
    for action in parser._actions:
        yield from action.option_strings
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from flags_of(command)


def public_members_of(value):
    """Returns a function's parameters, or the fields and methods that a class of ours defines."""
    if not inspect.isclass(value):
        return list(inspect.signature(value).parameters)
    classes = [each for each in value.__mro__ if each.__module__.startswith("pocketpod")]
    names = [name for each in classes for name in vars(each)]
    if dataclasses.is_dataclass(value):
        names += [field.name for field in dataclasses.fields(value)]
    return [name for name in names if not name.startswith("_")]


def test_the_reference_names_every_flag():
    assert missing_from_the_reference(list(flags_of(cli._parser()))) == []


def test_the_reference_names_every_variable():
    variables = [setting.variable for setting in config.SETTINGS.values()]
    variables += [*config.RUN_VARIABLES.values(), "POCKETPOD_TRANSFER_SECRET"]
    assert missing_from_the_reference(variables) == []


@pytest.mark.parametrize("module", [pocketpod, testing, transfer], ids=lambda each: each.__name__)
def test_the_reference_names_every_export_with_its_parameters_and_fields(module):
    exports = [getattr(module, name) for name in module.__all__]
    members = [name for each in exports if callable(each) for name in public_members_of(each)]
    assert missing_from_the_reference([*module.__all__, *members]) == []


def page_with(text, folder):
    path = folder / "page.md"
    path.write_text(text)
    return manual.Page(path)


@pytest.mark.parametrize(
    ("language", "text", "complaint"),
    [
        ("console", "$ python -c 'print(12)'\n1", "printed:\n12"),
        ("console", "$ python -c 'print(1); print(2)'\n1...", "printed:\n1\n2"),
        ("console", "$ python -c 'exit(3)'", "exited with 3"),
        ("console", "$ python -c pass\n$ echo $?\n3", "exited with 0"),
        ("console", "output without a command", "must start with a command"),
        ("sh", "python -c 'exit(3)'", "exited with 3"),
        ("sh", "srun python train.py", "srun cannot be run"),
        ("pycon", ">>> 1 + 1\n3", "doctest failed"),
        ("python", "# train.py\npass", "no command uses"),
        ("diff", "--- page.md\n-old\n-lines\n+new", "does not apply"),
        ("text", "anything", "cannot be run"),
    ],
)
def test_an_untrue_or_unchecked_example_fails(tmp_path, language, text, complaint):
    with pytest.raises(pytest.fail.Exception, match=complaint):
        manual.run(page_with(f"```{language}\n{text}\n```", tmp_path), tmp_path)


@pytest.mark.parametrize(
    ("language", "text", "error"),
    [
        ("python", "def (", SyntaxError),
        ("sh", "pocketpod run --topologie v5e-8 train.py", pytest.fail.Exception),
        ("yaml", "steps:\n  - run: pocketpod walk", pytest.fail.Exception),
    ],
)
def test_a_block_that_is_not_run_is_still_parsed(tmp_path, language, text, error):
    page = page_with(f"<!-- not run: a test -->\n```{language}\n{text}\n```", tmp_path)
    manual.run(page, tmp_path)
    with pytest.raises(error):
        manual.parse(*page.blocks())


def test_a_missing_file_or_heading_is_a_broken_link(tmp_path):
    text = "# A `b.c`\n[1](#a-bc) [2](page.md#d) ![3](gone.png) [4](page.md)"
    assert page_with(text, tmp_path).broken_links() == ["page.md#d", "gone.png"]
