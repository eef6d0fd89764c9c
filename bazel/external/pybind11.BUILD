load("@rules_cc//cc:cc_library.bzl", "cc_library")

cc_library(
    name = "pybind11",
    hdrs = glob(["pybind11/**/*.h"]),
    includes = ["."],
    visibility = ["@pocketpod//xla_plugin/python:__pkg__"],
    deps = ["@python//:headers"],
)
