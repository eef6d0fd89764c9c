"""Repository rules that link what fetch.py put into the user's cache.

They are `local`, so that Bazel asks again after a restart and notices a cache that was cleared.
"""

_FETCH = Label("//bazel:fetch.py")
_PYPROJECT = Label("//:pyproject.toml")

def _fetch(ctx, *args):
    ctx.watch(_FETCH)
    python = ctx.getenv("POCKETPOD_PYTHON") or ctx.which("python3")
    result = ctx.execute([python, ctx.path(_FETCH)] + list(args), timeout = 3600)
    if result.return_code:
        fail("fetch.py {} failed:\n{}".format(" ".join(args), result.stderr))
    return result.stdout.strip()

def _link_package(ctx, directory):
    for child in ctx.path(directory).readdir():
        ctx.symlink(child, child.basename)
    ctx.symlink(ctx.attr.build_file, "BUILD.bazel")

def _wheel_files_impl(ctx):
    attrs = ctx.attr
    _link_package(
        ctx,
        _fetch(ctx, "wheel", attrs.requirement, attrs.sha256, attrs.strip_prefix, *attrs.patterns),
    )

wheel_files = repository_rule(
    _wheel_files_impl,
    doc = "Some files out of a wheel that is pinned by its hash.",
    local = True,
    attrs = {
        "build_file": attr.label(),
        "patterns": attr.string_list(),
        "requirement": attr.string(),
        "sha256": attr.string(),
        "strip_prefix": attr.string(),
    },
)

def _conda_package_impl(ctx):
    _link_package(ctx, _fetch(ctx, "conda-package", ctx.attr.spec))

conda_package = repository_rule(
    _conda_package_impl,
    doc = "One conda-forge package, without its dependencies.",
    local = True,
    attrs = {"build_file": attr.label(), "spec": attr.string()},
)

def _conda_environment_impl(ctx):
    ctx.file("prefix.txt", _fetch(ctx, "conda", ctx.attr.spec))
    ctx.file("BUILD.bazel", 'exports_files(["prefix.txt"])')

conda_environment = repository_rule(
    _conda_environment_impl,
    doc = "A conda-forge program with its dependencies, which runs only where it was installed.",
    local = True,
    attrs = {"spec": attr.string()},
)

def _python_headers_impl(ctx):
    executable, include, cache_tag = _fetch(ctx, "interpreter").splitlines()
    ctx.symlink(include, "include")
    ctx.symlink(Label("//bazel/external:python.BUILD"), "BUILD.bazel")
    ctx.file("defs.bzl", "PYTHON = %r\nCACHE_TAG = %r\n" % (executable, cache_tag))

python_headers = repository_rule(
    _python_headers_impl,
    doc = "The headers and the path of the interpreter that the build is for.",
    local = True,
)

def _python_environment_impl(ctx):
    ctx.watch(_PYPROJECT)
    ctx.file("prefix.txt", _fetch(ctx, "environment", ctx.attr.group))
    ctx.file("BUILD.bazel", 'exports_files(["prefix.txt"])')

python_environment = repository_rule(
    _python_environment_impl,
    doc = "A virtual environment with the project's dependencies and one dependency group.",
    local = True,
    attrs = {"group": attr.string()},
)
