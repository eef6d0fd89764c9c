"""Stands in for the rule sets that Bazel 7 would otherwise download into every workspace."""

def _files_impl(ctx):
    for path, content in ctx.attr.files.items():
        ctx.file(path, content)

_files = repository_rule(_files_impl, attrs = {"files": attr.string_dict()})

def _forward(rule):
    return "def {0}(**kwargs):\n    native.{0}(**kwargs)\n".format(rule)

def _rule_set(package, rules):
    """Files that offer each of `rules` both in a file of its own and in defs.bzl."""
    files = {"%s/%s.bzl" % (package, rule): _forward(rule) for rule in rules}
    return files | {package + "/BUILD": "", package + "/defs.bzl": "".join(files.values())}

# buildifier: disable=unnamed-macro
def builtin_repositories():
    """Declares them as fronts for Bazel's native rules."""
    _files(name = "rules_cc", files = _rule_set("cc", [
        "cc_binary",
        "cc_import",
        "cc_library",
        "cc_test",
        "cc_toolchain",
        "cc_toolchain_suite",
    ]))
    _files(name = "rules_python", files = _rule_set("python", ["py_binary", "py_library", "py_test"]))
    _files(name = "rules_shell", files = _rule_set("shell", ["sh_binary", "sh_test"]))
    _files(name = "bazel_skylib", files = {
        "BUILD": "",
        "bzl_library.bzl": "def bzl_library(**_kwargs):\n    pass\n",
    })
