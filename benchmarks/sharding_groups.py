"""What the lowering of sharding groups costs, with none of them and with very many."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from absl import app, flags
from jax.extend.mlir import ir

import pocketpod
from benchmarks import measuring, transformer
from benchmarks.results import Row, print_table
from pocketpod import topology
from pocketpod.compat import xla
from pocketpod.compiler import pipeline
from pocketpod.compiler.options import Options
from pocketpod.compiler.program import Program

_ROUNDS = flags.DEFINE_integer("rounds", 5, "How often each case is timed.", lower_bound=1)
_MEMBERS = flags.DEFINE_integer("members", 100_000, "In the largest module.", lower_bound=20)


def chain(members: int) -> str:
    """Returns a module with pairs that each share a value with the one before, so all merge."""
    lines = []
    for i in range(members // 2):
        lines.append(f"%v{i + 1} = stablehlo.negate %v{i} : tensor<8xf32>")
        lines += [f"sdy.sharding_group %v{j} group_id={7 * i} : tensor<8xf32>" for j in (i, i + 1)]
    return "\n".join(["func.func @main(%v0: tensor<8xf32>) {", *lines, "return }"])


def imported(module: ir.Module) -> Program:
    return pipeline.import_program(
        Program(module, Options(b"", 1, 8, b""), topology.describe("v5e-8"))
    )


def lowering(members: int, context: ir.Context) -> measuring.Round:
    module = ir.Module.parse(chain(members), context)
    return lambda: measuring.timed(lambda: imported(module))


def measure() -> Iterator[Row]:
    module: Any = transformer.Workload(jax.devices(), "fsdp_tp").lower().compiler_ir()
    code = xla.serialize_module(module)
    readers = (lambda: imported(xla.parse_module(code)), lambda: xla.parse_module(code))
    sides: list[measuring.Round] = [functools.partial(measuring.timed, read) for read in readers]
    ours, parsing = np.multiply(measuring.medians(sides, 20 * _ROUNDS.value), 1e3)
    yield Row("Reading the step, which has no groups, against parsing it", "ms", ours, parsing, 1.1)

    count = _MEMBERS.value
    sides = [lowering(members, module.context) for members in (count, count // 10)]
    many, few = measuring.medians(sides, _ROUNDS.value)
    yield Row(f"{count:,} members against a tenth as many", "s", many, few, 15)


def main(_: Sequence[str]) -> None:
    pocketpod.configure("v5e-8")
    print_table(measure())


if __name__ == "__main__":
    app.run(main)
