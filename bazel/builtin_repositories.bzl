"""Stands in for the rule sets that Bazel 7 would otherwise download into every workspace."""

def _files_impl(ctx):
    for path, content in ctx.attr.files.items():
        ctx.file(path, content)

_files = repository_rule(_files_impl, attrs = {"files": attr.string_dict()})

def _native_rules(*names):
    return "".join(["def {0}(**kwargs):\n    native.{0}(**kwargs)\n".format(n) for n in names])

# buildifier: disable=unnamed-macro
def builtin_repositories():
    """Declares rules_cc, rules_python and bazel_skylib as fronts for Bazel's native rules."""
    _files(name = "rules_cc", files = {
        "cc/BUILD": "",
        "cc/defs.bzl": _native_rules(
            "cc_binary",
            "cc_import",
            "cc_library",
            "cc_test",
            "cc_toolchain",
            "cc_toolchain_suite",
        ),
    })
    _files(name = "rules_python", files = {
        "python/BUILD": "",
        "python/defs.bzl": _native_rules("py_binary", "py_library", "py_test"),
    })
    _files(name = "bazel_skylib", files = {
        "BUILD": "",
        "bzl_library.bzl": "def bzl_library(**_kwargs):\n    pass\n",
    })
