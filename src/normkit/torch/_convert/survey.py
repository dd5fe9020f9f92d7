"""Follows a model's code without data, to see what each norm would be fused with.

It steps through the rewritten syntax trees with a `Scope` that computes nothing. The outcome only
chooses where to install and what `explain` says: every real call decides again for itself.
"""

import ast
import inspect
import itertools
from collections import defaultdict
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from torch import nn

from normkit import _private
from normkit.torch._convert import install, known, swap
from normkit.torch._convert.frozen import is_frozen_class
from normkit.torch._convert.joining import is_waiting_convolution
from normkit.torch._convert.known import Activation
from normkit.torch._convert.rewrite import ITERATING_FUNCTIONS, ITERATING_METHODS, NESTED, SCOPE
from normkit.torch._convert.scope import Held, Scope
from normkit.torch._convert.source import Rewritten, rewritten
from normkit.torch._convert.twins import handwritten_twin
from normkit.torch._joint import rules

_MOST_DEPTH = 40
_MOST_TURNS = 256


class _Unknown:
    """A value that depends on the data."""


UNKNOWN = _Unknown()
_CONTAINERS = (nn.ModuleList, nn.Sequential, list, tuple, range, enumerate, zip)


class Outcome(NamedTuple):
    fused: str  # such as "add + relu"; empty if nothing was
    reason: str = ""


class _Return(Exception):
    pass


class _Frame:
    """One call of a rewritten function. Tests that depend on data or on the mode come out as `guess`."""

    def __init__(self, scope: "_DryScope", twin: Rewritten, module: nn.Module, arguments: tuple[Any, ...]) -> None:
        self.scope, self.module, self.globals = scope, module, twin.function.__globals__
        parameters = [argument.arg for argument in twin.tree.args.posonlyargs + twin.tree.args.args]
        self.names = dict(inspect.getclosurevars(twin.function).nonlocals) if twin.function.__closure__ else {}
        self.names |= dict.fromkeys(twin.function.__code__.co_varnames + twin.function.__code__.co_cellvars, UNKNOWN)
        self.names |= dict(zip(parameters, (module, scope, *arguments), strict=False))

    def run(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            match statement:
                case ast.Assign([target], value):
                    self.bind(target, self.evaluate(value))
                case ast.Return(value):
                    raise _Return(None if value is None else self.evaluate(value))
                case ast.If(test, body, orelse):
                    self.run(body if self.holds(test) else orelse)
                case ast.For(target, items, body):
                    values = self.evaluate(items)
                    for item in itertools.islice(values, _MOST_TURNS) if isinstance(values, _CONTAINERS) else [UNKNOWN]:
                        self.bind(target, item)
                        self.run(body)
                case ast.With(body=body) | ast.Try(body=body) | ast.While(body=body):
                    self.run(body)
                case _:
                    self.evaluate(statement)

    def bind(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            self.names[target.id] = value
        elif isinstance(target, ast.Tuple):
            fits = isinstance(value, tuple) and len(value) == len(target.elts)
            for place, part in enumerate(target.elts):
                self.bind(part, value[place] if fits else UNKNOWN)

    def holds(self, test: ast.expr) -> bool:
        value = self.evaluate(test)
        return bool(value) if isinstance(value, int | float | str | nn.Module | None) else self.scope.guess

    def evaluate(self, node: Any) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self.names.get(name, self.globals.get(name, ITERATING_FUNCTIONS.get(name, UNKNOWN)))
            case ast.Attribute(owner, name):
                return _attribute(self.evaluate(owner), name)
            case ast.Call(ast.Attribute(ast.Name(name), method), arguments, keywords) if name == SCOPE:
                values = [self.evaluate(argument) for argument in arguments]
                named = {keyword.arg or "": self.evaluate(keyword.value) for keyword in keywords}
                return getattr(self.scope, method)(*values, **named)
            case ast.Call(ast.Name("super")) if "__class__" in self.names:
                return super(self.names["__class__"], self.module)
            case ast.Call(ast.Name("getattr"), [owner, ast.Constant(str(name)), *default]):
                return _attribute(self.evaluate(owner), name, *map(self.evaluate, default))
            case ast.Call(ast.Attribute(owner, name), []) if name in ITERATING_METHODS:
                value = self.evaluate(owner)
                return (
                    list(getattr(value, name)())
                    if isinstance(value, nn.Module | dict) and hasattr(value, name)
                    else UNKNOWN
                )
            case ast.BoolOp(ast.Or(), [ast.Call() as flush, value]) if ast.unparse(flush) == f"{SCOPE}.flush()":
                return self.evaluate(flush) or self.evaluate(value)
            case ast.IfExp(test, body, orelse):
                return self.evaluate(body if self.holds(test) else orelse)
            case ast.Compare(left, [ast.Is() | ast.IsNot() as comparison], [ast.Constant(None)]):
                value = self.evaluate(left)
                return UNKNOWN if value is UNKNOWN else (value is None) == isinstance(comparison, ast.Is)
            case ast.Tuple(items) | ast.List(items):
                return tuple(map(self.evaluate, items))
            case ast.Subscript(owner, index):
                return _item(self.evaluate(owner), self.evaluate(index))
            case ast.UnaryOp(ast.USub(), ast.Constant(int(value))):
                return -value
        if not isinstance(node, NESTED):
            for child in ast.iter_child_nodes(node):
                self.evaluate(child)
        return UNKNOWN


def _attribute(owner: Any, name: str, default: Any = UNKNOWN) -> Any:
    """Properties run code, and the mode will change, so neither is read."""
    if name == "training" or not isinstance(owner, nn.Module | ModuleType | super):
        return UNKNOWN
    return UNKNOWN if isinstance(getattr(type(owner), name, None), property) else getattr(owner, name, default)


def _item(container: Any, index: Any) -> Any:
    if isinstance(container, nn.ModuleDict | dict):
        return container[index] if isinstance(index, str) and index in container else UNKNOWN
    is_sequence = isinstance(container, nn.ModuleList | nn.Sequential | list | tuple)
    return (
        container[index]
        if is_sequence and isinstance(index, int) and -len(container) <= index < len(container)
        else UNKNOWN
    )


class _DryScope(Scope):
    def __init__(self, survey: "Survey", root: nn.Module, guess: bool) -> None:
        super().__init__(root)
        self.survey, self.guess, self.ignores_hooks = survey, guess, survey.ignores_hooks
        self.stack: list[tuple[nn.Module, Any]] = []
        self.passed: dict[Held, list[tuple[nn.Module, Any]]] = {}  # the frames that ran while it was held
        self.notes: dict[Held, str] = {}
        self.doing = "the module returns it"
        self.branches = False  # whether a convolution that can take a branch's sum ran since the last sum

    def wait(self, owner: nn.Module, run: Any, x: Any, is_open: bool = True) -> Held:
        held = super().wait(owner, run, x, is_open)
        self.passed[held] = self.stack[-1:]
        return held

    def join(self, step: str, layer: Any, held: Held, convolution: nn.Module | None = None) -> None:
        """Notes a joint step. The device and the mode may change, so it is prepared for in all."""
        if (step == "scaled weights") == (is_frozen_class(layer) or not layer.training):
            self.survey.joints[layer].add(rules.describe(step, layer.weight.device, convolution))
        self.need(self.passed[held] + self.stack[-1:])

    def need(self, frames: list[tuple[nn.Module, Any]]) -> None:
        for module, function in frames:
            self.survey.needed[module].add(function)

    def hold(self, owner: nn.Module, run: Callable[..., Any], x: Any) -> Any:
        self.doing = "another norm follows"
        if is_waiting_convolution(x) and rules.is_plain_layer(owner):
            if rules.covariance_suits(x.owner) and rules.has_plain_options(owner):
                self.join("covariance", owner, x, x.owner)
            self.hold_scaled(owner, 0.0, x, promotes=False)
        return super().hold(owner, run, x)

    def hold_scaled(self, layer: Any, eps: float, x: Any, promotes: bool) -> None:
        if is_waiting_convolution(x) and rules.scaling_suits(x.owner):
            self.join("scaled weights", layer, x)

    def read(self, module: Any, x: Any) -> Any:
        before_pooling = type(x) is Held and x.activation is not None and x.result is None
        if before_pooling and type(module) is nn.MaxPool2d and rules.square_window(module):
            self.join("pooling", x.owner, x)
        self.value(x)
        if type(module) is not nn.Conv2d:
            return UNKNOWN
        self.branches = self.branches or rules.branch_suits(module)
        return self.wait(module, None, UNKNOWN, is_open=False)

    def activate(self, held: Held, activation: Activation) -> Any:
        added, plain = (
            held.residual is not None,
            rules.is_plain_layer(held.owner) and rules.has_plain_options(held.owner),
        )
        if added and plain and self.branches:
            self.join("branch sum", held.owner, held)
        self.branches = self.branches and not added
        self.compute(held, activation)
        if added or not (plain and rules.never_falls(*activation)):
            return UNKNOWN
        before_pooling = self.wait(held.owner, None, UNKNOWN, is_open=False)
        before_pooling.activation = activation
        return before_pooling

    def compute(self, held: Held, activation: Activation | None = None) -> Any:
        held.result = UNKNOWN
        if not held.is_open:
            return self.release(held)
        steps = ["add"] * (held.residual is not None) + ([activation.name] if activation else [])
        self.release(held)
        self.survey.outcomes[held.owner].add(
            Outcome(" + ".join(steps), self.notes.get(held, "") if steps else self.doing)
        )
        if steps or swap.has_own_forward(held.owner):
            self.need(self.passed[held] if steps else self.passed[held][:1])
        return UNKNOWN

    def note_frame(self) -> None:
        for held in self.held:
            self.passed[held] += self.stack[-1:]

    def is_tensor(self, value: Any) -> bool:
        return True

    def can_add(self, held: Any, other: Any) -> bool:
        return other is UNKNOWN

    def add(self, left: Any, right: Any, in_place: bool) -> Any:
        self.note_frame()
        self.doing = "it is the shortcut of a sum, or is added in place to another tensor"
        result = super().add(left, right, in_place)
        self.doing = "its output is used again, or by other code"
        return result

    def method(self, x: Any, name: str) -> Any:
        self.note_frame()
        return super().method(x, name)

    def call(self, function: Any, x: Any, /, *arguments: Any, **keywords: Any) -> Any:
        self.note_frame()
        name = (
            type(function).__name__ if isinstance(function, nn.Module) else getattr(function, "__name__", "other code")
        )
        hooked = isinstance(function, nn.Module) and not _private.is_plain_call(function)
        self.doing = f"{name} follows" + (", and has hooks" if hooked else "")
        result = super().call(function, x, *arguments, **keywords)
        self.doing = "its output is used again, or by other code"
        return result

    def passes_through(self, module: nn.Module) -> bool:
        if known.rate_of(module):
            for held in self.held:
                self.notes[held] = f"only while {type(module).__name__} is off"
        return known.rate_of(module) is not None or known.is_identity(module)

    def twins_of(self, module: Any) -> dict[Any, Any] | None:
        if len(self.stack) > _MOST_DEPTH or not self.survey.may_enter(module):
            return None
        return {type(module).forward: type(module).forward}

    def method_twin(self, owner: Any, function: Any) -> Any:
        usable = isinstance(owner, nn.Module) and self.twins_of(owner) and not function.__module__.startswith("torch.")
        return function if usable and not isinstance(rewritten(function), str) else None

    def enter(self, module: Any, twin: Any, x: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Here `twin` is the original function, or a handwritten twin."""
        self.survey.entered.add(module)
        self.stack.append((module, twin))
        self.note_frame()
        outer, self.owner, result = self.owner, module, None
        handwritten = handwritten_twin(module) if twin is type(module).forward else None
        source = twin if twin.__module__.startswith("normkit.") else handwritten or rewritten(twin)
        if isinstance(source, Rewritten):
            try:
                first = x if source.takes_held else self.value(x)
                _Frame(self, source, module, (first, *arguments)).run(source.tree.body)
            except _Return as returned:
                result = returned.args[0]
        else:
            result = source(module, self, x)  # type: ignore[operator]
        self.stack.pop()
        self.owner = outer
        return result

    def opaque(self, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if any(function is iterate for iterate in ITERATING_FUNCTIONS.values()) and not keywords:
            fit = int if function is range else (nn.ModuleList, nn.Sequential, list, tuple)
            if all(isinstance(argument, fit) for argument in arguments):
                return function(*arguments)
        return UNKNOWN


class Survey:
    """`installed_only` follows the model as it runs now; otherwise, as it could."""

    def __init__(self, model: nn.Module, installed_only: bool, ignores_hooks: bool = False) -> None:
        self.installed_only, self.ignores_hooks = installed_only, ignores_hooks
        self.outcomes: dict[nn.Module, set[Outcome]] = defaultdict(set)
        self.needed: dict[nn.Module, set[Any]] = defaultdict(set)  # the functions of each module that take part
        self.joints: dict[nn.Module, set[str]] = defaultdict(set)
        self.entered: set[nn.Module] = set()
        self.has_norm: dict[nn.Module, bool] = {}
        for module in model.modules():
            if module not in self.entered and self.may_enter(module):
                for guess in (True, False):
                    scope = _DryScope(self, module, guess)
                    result = scope.enter(module, type(module).forward, UNKNOWN, (), {})
                    scope.doing = "the module returns it"
                    scope.settle(result)

    def contains_norm(self, module: nn.Module) -> bool:
        if module not in self.has_norm:
            own = swap.is_norm(module) or is_frozen_class(module)
            self.has_norm[module] = own or any(self.contains_norm(child) for child in module.children())
        return self.has_norm[module]

    def may_enter(self, module: nn.Module) -> bool:
        if self.installed_only:
            return install.is_installed(module) and module.forward.fuses  # type: ignore[attr-defined]
        if not self.contains_norm(module) or (swap.is_norm(module) and not swap.has_own_forward(module)):
            return False
        return install.obstacle(module) is None
