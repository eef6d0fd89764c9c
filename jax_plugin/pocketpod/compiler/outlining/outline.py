"""Decides whether outlining pays, and makes a function of each kind of group."""

import collections
import dataclasses
import itertools
from collections.abc import Hashable, Sequence
from typing import Any

from jax.extend.mlir import ir, passmanager
from jax.extend.mlir.dialects import stablehlo as ops

from pocketpod.compat import xla
from pocketpod.compiler import stablehlo
from pocketpod.compiler.outlining import groups
from pocketpod.compiler.outlining.groups import Group, Value

_MIN_RESULTS = 8
# Partitioning or compiling one more module takes about as long as this many ops do.
_OPS_FOR_A_MODULE = 150
_MIN_SPEEDUP = 2
# A random draw is smaller than this, so a larger function has several that may be alike.
_MIN_OPS_INLINED = 1200
# These ops have effects, or tie shardings together without a value that passes between them.
_INSEPARABLE = frozenset(("CustomSPMDPartitioning", "sdy.sharding_group", "stablehlo.rng"))
_PURE_DESPITE_ITS_FLAG = "annotate_device_placement"
_DONATIONS = ("jax.buffer_donor", "tf.aliasing_output")


@dataclasses.dataclass(frozen=True)
class Function:
    bytecode: bytes
    """A module whose main is the function."""
    positions: Sequence[int | None]
    """Each output's position among the program's results in the first call, or None for a key."""


@dataclasses.dataclass(frozen=True)
class Call:
    function: int
    inputs: Sequence[int]
    outputs: Sequence[int]


@dataclasses.dataclass(frozen=True)
class Outline:
    """A program as a list of calls. Its values are numbered, and the parameters come first."""

    functions: Sequence[Function]
    calls: Sequence[Call]
    """The first call passes the parameters on, and makes the others' constants."""
    results: Sequence[int]


@dataclasses.dataclass
class _Kind:
    """Groups that differ only in their literals."""

    groups: list[Group] = dataclasses.field(default_factory=list)
    literals: list[list[Any]] = dataclasses.field(default_factory=list)


def outline(original: ir.Module, op_names: frozenset[str]) -> Outline | None:
    """Returns the module's outline, or None if it is no initializer or has too few repeats."""
    if "func.call" not in op_names or not _is_initializer(original, op_names):
        return None
    module = xla.copy_module(original)
    with module.context, ir.Location.unknown():
        symbols = ir.SymbolTable(module.operation)
        main, sizes = symbols["main"].operation, _InlinedSizes(symbols)
        _inline_large_calls(main, symbols, sizes)
        _copy_returned_parameters(main.regions[0].blocks[0])
        found = groups.cut(main.regions[0].blocks[0])
        if found is None:
            return None
        kinds = _classify(found, main)
        costs = [(sum(map(sizes.of, kind.groups[0].ops)), len(kind.groups)) for kind in kinds]
        outlined = sum(size + _OPS_FOR_A_MODULE for size, _ in costs) + _OPS_FOR_A_MODULE
        if sum(size * count for size, count in costs) < _MIN_SPEEDUP * outlined:
            return None
        passmanager.PassManager.parse("builtin.module(symbol-dce)").run(module.operation)
        return _Writer(module, main).write(found, kinds)


def _is_initializer(module: ir.Module, op_names: frozenset[str]) -> bool:
    main: Any = ir.SymbolTable(module.operation)["main"]
    body = main.regions[0].blocks[0]
    if len(main.type.results) < _MIN_RESULTS or not all(map(groups.is_key_array, body.arguments)):
        return False
    if op_names & _INSEPARABLE or any(
        stablehlo.signature_attributes(module, d) for d in _DONATIONS
    ):
        return False
    calls: list[Any] = ir.get_ops_of_type(module, ops.CustomCallOp)
    return not any(
        call.has_side_effect and call.call_target_name.value != _PURE_DESPITE_ITS_FLAG
        for call in calls
    )


class _InlinedSizes:
    """Counts the ops that an op stands for once all calls are inlined."""

    def __init__(self, symbols: ir.SymbolTable) -> None:
        self._symbols = symbols
        self._functions: dict[ir.Operation, int] = {}

    def of(self, op: ir.Operation) -> int:
        if (callee := stablehlo.callee_of(op, self._symbols)) is not None:
            if callee not in self._functions:
                self._functions[callee] = self.of(callee)
            return self._functions[callee]
        blocks = (block for region in op.regions for block in region)
        return 1 + sum(self.of(view.operation) for block in blocks for view in block.operations)


def _inline_large_calls(main: ir.Operation, symbols: ir.SymbolTable, sizes: _InlinedSizes) -> None:
    """Inlines the large functions that main calls once, such as a jit around the whole model."""
    while True:
        by_callee = collections.defaultdict(list)
        for view in main.regions[0].blocks[0].operations:
            if (op := view.operation).name == "func.call":
                by_callee[op.attributes["callee"]].append(op)
        # Any other attribute, such as a sharding, would be lost.
        single = (
            op for op, *others in by_callee.values() if not others and len(op.attributes) == 1
        )
        large = [call for call in single if sizes.of(call) >= _MIN_OPS_INLINED]
        if not large:
            return
        for call in large:
            stablehlo.inline(call, symbols)


def _copy_returned_parameters(main: ir.Block) -> None:
    """Gives an op to each parameter that is also a result, as a training state's key may be."""
    terminator = stablehlo.terminator_of(main)
    for i, value in enumerate(terminator.operands):
        if isinstance(value, ir.BlockArgument):
            with ir.InsertionPoint(terminator):
                terminator.operands[i] = ops.reshape(value.type, value)


def _classify(found: Sequence[Group], main: ir.Operation) -> list[_Kind]:
    attributes = _result_attributes(main)
    kinds: dict[Hashable, _Kind] = collections.defaultdict(_Kind)
    for group in found:
        key, literals = groups.describe(group)
        kind = kinds[key, *(attributes.get(position) for _, position in group.outputs)]
        kind.groups.append(group)
        kind.literals.append(literals)
    return [*kinds.values()]


def _result_attributes(main: ir.Operation) -> dict[int | None, ir.Attribute]:
    """Maps the position of each of main's results to its attributes, without its name."""
    count = len(ir.FunctionType(ir.TypeAttr(main.attributes["function_type"]).value).results)
    if "res_attrs" not in main.attributes:
        return dict.fromkeys(range(count), ir.DictAttr.get({}))
    listed = map(ir.DictAttr, ir.ArrayAttr(main.attributes["res_attrs"]))
    return {
        position: ir.DictAttr.get({a.name: a.attr for a in named if a.name != "jax.result_info"})
        for position, named in enumerate([each[i] for i in range(len(each))] for each in listed)
    }


class _Writer:
    """Copies the first group of each kind into a module of its own."""

    def __init__(self, module: ir.Module, main: ir.Operation) -> None:
        self._module, self._main = module, main
        self._others = [view for view in module.body.operations if view.operation != main]
        self._result_attributes = _result_attributes(main)
        self._parameters = list(main.regions[0].blocks[0].arguments)

    def write(self, found: Sequence[Group], kinds: Sequence[_Kind]) -> Outline:
        # Each function gets the literals in which its groups differ as further inputs.
        varying = [
            [i for i, column in enumerate(zip(*kind.literals, strict=True)) if len({*column}) > 1]
            for kind in kinds
        ]
        signatures = {
            group: (index + 1, [*group.inputs, *(literals[i] for i in varying[index])])
            for index, kind in enumerate(kinds)
            for group, literals in zip(kind.groups, kind.literals, strict=True)
        }
        passed = (each for _, inputs in signatures.values() for each in inputs)
        # The zero keeps the first function from having no outputs.
        constants = [*dict.fromkeys([0, *(x for x in passed if not isinstance(x, ir.Value))])]

        count = itertools.count(len(self._parameters))
        numbers = {each: next(count) for each in (*self._parameters, *constants)}
        calls, results = [Call(0, range(len(self._parameters)), [*numbers.values()])], {}
        for group in found:
            function, inputs = signatures[group]
            outputs = [next(count) for _ in group.outputs]
            calls.append(Call(function, [numbers[each] for each in inputs], outputs))
            for number, (value, position) in zip(outputs, group.outputs, strict=True):
                if position is None:
                    numbers[value] = number
                else:
                    results[position] = number
        functions = [self._prologue(constants), *map(self._function, kinds, varying)]
        return Outline(functions, calls, [results[i] for i in range(len(results))])

    def _prologue(self, constants: Sequence[Any]) -> Function:
        types = [value.type for value in self._parameters]
        module, main, body = self._begin(types, [value.location for value in self._parameters])
        if "arg_attrs" in self._main.attributes:
            main.attributes["arg_attrs"] = self._main.attributes["arg_attrs"]
        with ir.InsertionPoint(body):
            values = [*body.arguments, *(ops.constant(_attribute(each)) for each in constants)]
        return self._finish(module, main, [(value, None) for value in values])

    def _function(self, kind: _Kind, varying: Sequence[int]) -> Function:
        group, literals = kind.groups[0], kind.literals[0]
        types = [value.type for value in group.inputs]
        types += (_attribute(literals[i]).type for i in varying)
        module, main, body = self._begin(types, [ir.Location.unknown()] * len(types))
        arguments = list(body.arguments)
        copies = dict(zip(group.inputs, arguments, strict=False))
        lifted, indices = (
            dict(zip(varying, arguments[len(copies) :], strict=True)),
            itertools.count(),
        )
        for op in group.ops:
            own = [(lifted.get(next(indices)), literal) for literal in groups.literals_of(op)]
            with ir.InsertionPoint(body), op.location:
                if all(argument is None for argument, _ in own):
                    results = _copy(op, copies)
                else:
                    given = [ops.constant(_attribute(x)) if a is None else a for a, x in own]
                    results = given if op.name == groups.CONSTANT else [_lookup(op, given, copies)]
            copies.update(zip(op.results, results, strict=True))
        return self._finish(module, main, [(copies[value], at) for value, at in group.outputs])

    def _begin(
        self, types: Sequence[ir.Type], locations: Sequence[ir.Location]
    ) -> tuple[ir.Module, ir.Operation, ir.Block]:
        module, attributes = ir.Module.create(), self._module.operation.attributes
        for named in (attributes[i] for i in range(len(attributes))):
            module.operation.attributes[named.name] = named.attr
        with ir.InsertionPoint(module.body):
            for other in self._others:
                other.clone()
            name: dict[str, ir.Attribute] = {"sym_name": ir.StringAttr.get("main")}
            main = ir.Operation.create("func.func", attributes=name, regions=1).operation
        return module, main, main.regions[0].blocks.append(*types, arg_locs=locations)

    def _finish(
        self, module: ir.Module, main: ir.Operation, outputs: Sequence[tuple[Value, int | None]]
    ) -> Function:
        body, (values, positions) = main.regions[0].blocks[0], zip(*outputs, strict=True)
        ir.Operation.create("func.return", [], values, ip=ir.InsertionPoint(body))
        types = [value.type for value in body.arguments], [value.type for value in values]
        main.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(*types))
        main.attributes["res_attrs"] = ir.ArrayAttr.get(
            [self._result_attributes.get(at, ir.DictAttr.get({})) for at in positions]
        )
        passmanager.PassManager.parse("builtin.module(symbol-dce)").run(module.operation)
        return Function(xla.to_bytecode(module), positions)


def _attribute(literal: Any) -> Any:
    """Returns a literal as a constant's value. One that is an int is an index."""
    if not isinstance(literal, int):
        return literal
    index = ir.IntegerType.get_signless(32)
    type_ = ir.RankedTensorType.get([], index)
    return ir.DenseElementsAttr.get_splat(type_, ir.IntegerAttr.get(index, literal))


def _copy(op: ir.Operation, copies: dict[Value, Value]) -> Sequence[Value]:
    """Clones an op at the insertion point, so that it uses `copies` in place of outer values."""

    def visit(inner: ir.Operation) -> ir.WalkResult:
        for i, value in enumerate(inner.operands):
            if value in copies:
                inner.operands[i] = copies[value]
        return ir.WalkResult.ADVANCE

    clone = op.clone().operation
    clone.walk(visit)
    return list(clone.results)


def _lookup(op: ir.Operation, starts: Sequence[Value], copies: dict[Value, Value]) -> Value:
    """Returns a dynamic slice that takes as much as the static slice `op` does."""
    sizes = ir.RankedTensorType(op.result.type).shape
    return ops.dynamic_slice(copies[op.operands[0]], starts, sizes)
