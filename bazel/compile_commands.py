"""Writes compile_commands.json, for clang-tidy and editors, from Bazel's own compile actions."""

import json
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
_GCC_ONLY = {
    "-fno-canonical-system-headers",
    "-Wno-free-nonheap-object",
    "-Wunused-but-set-parameter",
}


def bazel(*arguments: str) -> str:
    return subprocess.check_output([ROOT / "bazelw", *arguments], cwd=ROOT, text=True).strip()


def main() -> None:
    query = 'mnemonic("CppCompile", //xla_plugin/...)'
    actions = json.loads(bazel("aquery", "--output=jsonproto", query))["actions"]
    # The links in the execution root change with each build, and the output base's stay.
    output_base = bazel("info", "output_base")
    commands = []
    for action in actions:
        arguments = [
            f"{output_base}/{argument}" if argument.startswith("external/") else argument
            for argument in action["arguments"]
            if argument not in _GCC_ONLY
        ]
        source = arguments[arguments.index("-c") + 1]
        commands.append({"directory": str(ROOT), "arguments": arguments, "file": source})
    (ROOT / "compile_commands.json").write_text(json.dumps(commands, indent=1))


if __name__ == "__main__":
    main()
