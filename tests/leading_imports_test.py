"""Which of a script's imports the launcher makes ahead, for hosts to share."""

import pytest

from pocketpod.launch import leading_imports
from pocketpod.launch.leading_imports import Import, SetVariable

FILES = {
    "calls.py": "import csv\nprint()\nimport wave",
    "own/__init__.py": "import csv",
    "own/__main__.py": "from . import layers\nimport jax",
    "own/layers.py": "import own, wave\nWIDTH = 8",
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "'''Doc.'''\nimport os, jax.numpy as jnp\ndef f(): print()\nimport flax",
            "os jax.numpy flax",
        ),
        ("import os\nos.environ['JAX_ENABLE_X64'] = os.getenv('X')\nimport jax", "os"),
        ("import os\nold = os.environ['X']\nimport jax", "os"),
        ("import sys\nsys.path.insert(0, 'x')\nimport jax", "sys"),
        ("import sys\nsys.argv = []\nimport jax", "sys"),
        ("import os\nif os.name: import jax", "os"),
        ("import os, missing_module, jax", "os"),
        ("import calls, jax", "csv"),
        ("from own import layers\nimport jax", "csv wave jax"),
        ("import os\n)", ""),
    ],
)
def test_the_search_ends_where_a_statement_could_matter_to_an_import(folder, text, expected):
    (folder / "script.py").write_text(text)
    steps = leading_imports.of_program(str(folder / "script.py"), is_module=False)
    assert [step.module for step in steps] == expected.split()


def test_a_package_that_is_run_has_the_imports_of_its_main_module(folder):
    steps = leading_imports.of_program("own", is_module=True)
    assert steps == [Import("csv"), Import("wave"), Import("jax")]


def test_constant_variables_are_set_in_their_place_among_the_imports(folder):
    text = "import os\nos.environ['A'] = '1'\nos.environ.setdefault('B', '2')\nfrom jax import P"
    (folder / "script.py").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    assert leading_imports.of_program(str(folder / "script.py"), is_module=False) == [
        Import("os"),
        SetVariable("A", "1", overwrites=True),
        SetVariable("B", "2", overwrites=False),
        Import("jax", ("P",)),
    ]
