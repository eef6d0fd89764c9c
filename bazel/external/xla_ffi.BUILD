load("@rules_cc//cc:cc_library.bzl", "cc_library")

cc_library(
    name = "xla_ffi",
    hdrs = glob(["xla/**/*.h"]),
    includes = ["."],
    visibility = ["//visibility:public"],
)
