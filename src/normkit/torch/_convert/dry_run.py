"""Steps through a rewritten function without data. Its calls go to a scope, as they do when it runs."""

import ast
import contextlib
import inspect
import itertools
import operator
from collections.abc import Callable
from types import ModuleType
from typing import Protocol

from torch import nn

from normkit.torch._compat import language
from normkit.torch._convert import inert
from normkit.torch._convert.conversion import Value
from normkit.torch._convert.rewrite import ITERATING_FUNCTIONS, NESTED, SCOPE
from normkit.torch._convert.source import Rewritten

_MOST_TURNS = 256
_BUILTINS = ITERATING_FUNCTIONS | {"getattr": getattr, "hasattr": hasattr}
_CONTAINERS = (nn.ModuleList, nn.Sequential, list, tuple, range, enumerate, zip)


class Unknown:
    """A value that depends on the data, as its attributes do."""

    def __getattr__(self, name: str) -> "Unknown":
        return vars(self).setdefault(name, Unknown())


class _Scope(Protocol):
    guess: bool
    opaque: Callable[..., Value]


class Return(Exception):
    pass


class Frame:
    """One call of a rewritten function. Tests that depend on data or on the mode come out as `guess`."""

    def __init__(self, scope: _Scope, version: Rewritten, module: nn.Module, arguments: tuple[Value, ...]) -> None:
        self.scope, self.module, self.globals = scope, module, version.function.__globals__
        parameters = [argument.arg for argument in version.tree.args.posonlyargs + version.tree.args.args]
        self.names = dict(inspect.getclosurevars(version.function).nonlocals) if version.function.__closure__ else {}
        code = version.function.__code__
        self.names |= {name: Unknown() for name in code.co_varnames + code.co_cellvars}
        self.names |= dict(zip(parameters, (module, scope, *arguments), strict=False))

    def run(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            match statement:
                case ast.Assign([target], value):
                    self.bind(target, self.evaluate(value))
                case ast.Return(value):
                    raise Return(None if value is None else self.evaluate(value))
                case ast.If(test, body, orelse):
                    self.run(body if self.holds(test) else orelse)
                case ast.For(target, items, body):
                    values = self.evaluate(items)
                    for item in (
                        itertools.islice(values, _MOST_TURNS) if isinstance(values, _CONTAINERS) else [Unknown()]
                    ):
                        self.bind(target, item)
                        self.run(body)
                case ast.With(items, body):
                    for item in items:
                        self.evaluate(item)
                    self.run(body)
                case ast.Try(body=body) | ast.While(body=body):
                    self.run(body)
                case _:
                    self.evaluate(statement)

    def bind(self, target: ast.expr, value: Value) -> None:
        if isinstance(target, ast.Name):
            self.names[target.id] = value
        elif isinstance(target, ast.Tuple):
            fits = isinstance(value, tuple) and len(value) == len(target.elts)
            for place, part in enumerate(target.elts):
                self.bind(part, value[place] if fits else Unknown())

    def holds(self, test: ast.expr) -> bool:
        truth = _truth(self.evaluate(test))
        return self.scope.guess if truth is None else truth

    def evaluate(self, node: ast.AST) -> Value:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self.names.get(name, language.imported(self.globals.get(name, _BUILTINS.get(name, Unknown()))))
            case ast.Attribute(owner, name):
                return attribute_of(self.evaluate(owner), name)
            case ast.Call(ast.Attribute(ast.Name(name), method), arguments, keywords) if name == SCOPE:
                values = [self.evaluate(argument) for argument in arguments]
                named = {keyword.arg or "": self.evaluate(keyword.value) for keyword in keywords}
                return getattr(self.scope, method)(*values, **named)
            case ast.Call(ast.Name("super"), arguments):
                kind = self.evaluate(arguments[0]) if arguments else self.names.get("__class__")
                known_class = isinstance(kind, type) and isinstance(self.module, kind)
                return super(kind, self.module) if known_class else Unknown()
            case ast.Call(ast.Call(ast.Attribute(_, "iterated")) as function, arguments):
                return self.scope.opaque(self.evaluate(function), *map(self.evaluate, arguments))
            case ast.BoolOp(ast.Or(), [ast.Call() as flush, value]) if ast.unparse(flush) == f"{SCOPE}.unknown()":
                return self.evaluate(flush) or self.evaluate(value)
            case ast.NamedExpr(ast.Name(name), value):
                self.names[name] = self.evaluate(value)
                return self.names[name]
            case ast.IfExp(test, body, orelse):
                return self.evaluate(body if self.holds(test) else orelse)
            case ast.Compare(left, [ast.Is() | ast.IsNot() as comparison], [ast.Constant(None)]):
                value = self.evaluate(left)
                return Unknown() if isinstance(value, Unknown) else (value is None) == isinstance(comparison, ast.Is)
            case ast.Compare(left, [comparison], [right]) if type(comparison) in _COMPARISONS:
                pair = self.evaluate(left), self.evaluate(right)
                return _COMPARISONS[type(comparison)](*pair) if all(map(_is_setting, pair)) else Unknown()
            case ast.UnaryOp(ast.Not(), operand):
                return Unknown() if (truth := _truth(self.evaluate(operand))) is None else not truth
            case ast.BoolOp(joint, operands):
                decisive, outcome = isinstance(joint, ast.Or), Unknown()
                for place, operand in enumerate(operands):
                    value = self.evaluate(operand)
                    if _truth(value) is decisive:
                        return value
                    outcome = value if place == 0 or _truth(outcome) is not None else outcome
                return outcome
            case ast.Tuple(items) | ast.List(items):
                return tuple(map(self.evaluate, items))
            case ast.UnaryOp(ast.USub(), ast.Constant(int(value))):
                return -value
        if not isinstance(node, NESTED):
            for child in ast.iter_child_nodes(node):
                self.evaluate(child)
        return Unknown()


def _truth(value: Value) -> bool | None:
    return bool(value) if isinstance(value, int | float | str | nn.Module | None) else None


def _is_setting(value: Value) -> bool:
    return all(map(_is_setting, value)) if type(value) is tuple else inert.is_scalar(value)


def _is_in(value: Value, values: Value) -> bool:
    return value in values if type(values) is tuple else str(value) in str(values)


_COMPARISONS = {ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.In: _is_in, ast.NotIn: lambda *pair: not _is_in(*pair)}


def attribute_of(owner: Value, name: str, *default: Value) -> Value:
    """Properties run code, and the mode will change, so neither is read."""
    if isinstance(owner, nn.Module) and not hasattr(type(owner), name):
        # A class's own `__getattr__`, as diffusers' models have, will most likely find its submodules.
        with contextlib.suppress(AttributeError):
            return nn.Module.__getattr__(owner, name)
    readable = isinstance(owner, ModuleType | super) or (isinstance(owner, nn.Module) and inert.is_stored(owner, name))
    return getattr(owner, name, *default or [Unknown()]) if readable and name != "training" else Unknown()


def item_of(container: Value, index: Value) -> Value:
    if isinstance(container, nn.ModuleDict | dict):
        return container[index] if isinstance(index, str) and index in container else Unknown()
    is_sequence = isinstance(container, nn.ModuleList | nn.Sequential | list | tuple)
    return (
        container[index]
        if is_sequence and isinstance(index, int) and -len(container) <= index < len(container)
        else Unknown()
    )
