"""The project's C++ targets, with its warnings."""

load("@rules_cc//cc:defs.bzl", "cc_library", "cc_test")

_COPTS = ["-Wall", "-Wextra", "-fvisibility=hidden"]

def plugin_library(name, copts = [], **kwargs):
    cc_library(name = name, copts = _COPTS + copts, **kwargs)

def plugin_test(name, deps, **kwargs):
    cc_test(
        name = name,
        size = "small",
        timeout = "moderate",  # ThreadSanitizer on a busy machine needs over a minute.
        tags = ["asan"],
        # Optimizing googletest's macros costs far more than running them.
        copts = _COPTS + ["-O0", "-U_FORTIFY_SOURCE"],
        deps = deps + ["//xla_plugin/base:testing", "@googletest//:gtest_main"],
        **kwargs
    )
