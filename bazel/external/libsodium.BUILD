load("@rules_cc//cc:cc_library.bzl", "cc_library")

cc_library(
    name = "libsodium",
    srcs = ["lib/libsodium.a"],
    hdrs = glob(["include/**/*.h"]),
    includes = ["include"],
    # The archive's code is position-independent only as long as nothing can replace its symbols.
    # Hiding them also keeps it apart from any other libsodium in the process.
    linkopts = [
        "-Wl,--exclude-libs,libsodium.a",
        "-pthread",
    ],
    visibility = [
        "@pocketpod//xla_plugin/file_guard:__pkg__",
        "@pocketpod//xla_plugin/transfer:__pkg__",
    ],
)
