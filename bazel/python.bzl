"""Python programs and tests, run with pocketpod importable as if it were installed."""

load("@python//:defs.bzl", "PYTHON")
load("@rules_shell//shell:sh_binary.bzl", "sh_binary")
load("@rules_shell//shell:sh_test.bzl", "sh_test")

_PREFIX = "@test_environment//:prefix.txt"
_RUNTIME = [_PREFIX, "//bazel:site/sitecustomize.py", "//jax_plugin:site"]

def python_binary(name, command, data = [], **kwargs):
    """A program for `bazel run`, started in the folder that Bazel was called from.

    Args:
      name: the target's name.
      command: the interpreter's arguments. One that starts with `//` is a path in the workspace.
      data: the files that it needs.
      **kwargs: passed to sh_binary.
    """
    sh_binary(
        name = name,
        srcs = ["//bazel:python.sh"],
        args = ["$(rootpath %s)" % _PREFIX] + command,
        data = data + _RUNTIME,
        **kwargs
    )

def pytest_test(name, srcs, data = [], **kwargs):
    sh_test(
        name = name,
        srcs = ["//bazel:python.sh"],
        args = ["$(rootpath %s)" % _PREFIX, "-m", "pytest"] + ["$(rootpath %s)" % s for s in srcs],
        data = srcs + data + _RUNTIME + ["//:pyproject.toml"],
        **kwargs
    )

def python_genrule(name, script, srcs, outs, **kwargs):
    """Runs a script that needs only the standard library as `script SRCS... OUTS...`."""
    native.genrule(
        name = name,
        srcs = srcs,
        outs = outs,
        cmd = "'%s' $(execpath %s) $(SRCS) $(OUTS)" % (PYTHON, script),
        tools = [script],
        **kwargs
    )
