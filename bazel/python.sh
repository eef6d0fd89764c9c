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
arguments=()
for argument in "$@"; do
  [[ $argument == //* ]] && argument="$PWD/${argument#//}"
  arguments+=("$argument")
done
cd "${BUILD_WORKING_DIRECTORY:-.}"
exec "$python" "${arguments[@]}"
