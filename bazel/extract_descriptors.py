"""Collects the descriptors in generated `_pb2.py` modules into one FileDescriptorSet.

The modules are parsed and not imported, since importing them would load TensorFlow.

Usage: extract_descriptors.py MODULE... OUTPUT
"""

import ast
import sys
from pathlib import Path

_FILE_FIELD = b"\x0a"  # FileDescriptorSet.file: field 1, length-delimited.


def descriptor(module: Path) -> bytes:
    for node in ast.walk(ast.parse(module.read_bytes())):
        match node:
            case ast.Call(ast.Attribute(attr="AddSerializedFile"), [ast.Constant(bytes(found))]):
                return found
    raise ValueError(f"{module} holds no descriptor")


def varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value % 128 + 128]) + varint(value // 128)


if __name__ == "__main__":
    *modules, output = map(Path, sys.argv[1:])
    output.write_bytes(b"".join(_FILE_FIELD + varint(len(d)) + d for d in map(descriptor, modules)))
