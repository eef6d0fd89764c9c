load("@rules_cc//cc:cc_library.bzl", "cc_library")

cc_library(
    name = "gtest_main",
    testonly = True,
    srcs = glob([
        "lib/libgtest.so.*",
        "lib/libgtest_main.so.*",
    ]),
    hdrs = glob(["include/**/*.h"]),
    includes = ["include"],
    linkopts = ["-pthread"],
    visibility = ["//visibility:public"],
)
