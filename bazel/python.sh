#!/bin/bash
# Usage: python.sh PREFIX_FILE ARGUMENTS...   See python.bzl.
set -eu
python="$(cat "$1")/bin/python"
shift
export PYTHONPATH="$PWD/bazel/site:$PWD"
# The runfiles link to the checkout, which is to stay free of caches.
export PYTHONDONTWRITEBYTECODE=1
if [ -n "${XML_OUTPUT_FILE:-}" ]; then
  export PYTEST_ADDOPTS="-p no:cacheprovider --junitxml='$XML_OUTPUT_FILE'"
fi
if [ -n "${PRELOAD_ASAN:-}" ]; then
  # Python itself has no sanitizer, whose runtime must come first and find the C++ library's throw.
  LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)"
  # Python's own allocator would hide a reference that is dropped too often, and it never frees all.
  export LD_PRELOAD PYTHONMALLOC=malloc ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1
fi
arguments=()
for argument in "$@"; do
  [[ $argument == //* ]] && argument="$PWD/${argument#//}"
  arguments+=("$argument")
done
cd "${BUILD_WORKING_DIRECTORY:-.}"
exec "$python" "${arguments[@]}"
