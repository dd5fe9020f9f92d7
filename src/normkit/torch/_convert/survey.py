"""Follows a model's code without data, to see what each norm would be fused with.

It steps through the rewritten syntax trees with a `JoiningScope` that computes nothing. The outcome only
chooses where to install and what `explain` says: every real call decides again for itself.
"""

import ast
import contextlib
import functools
import inspect
import itertools
import operator
from collections import defaultdict
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor, nn

from normkit._core.settings import Kind
from normkit.torch._compat import private
from normkit.torch._convert import foreign, inert, install, known, layers, liveness, wrappers
from normkit.torch._convert.conversion import Value
from normkit.torch._convert.deferring import Deferred, Run, is_deferred_sum
from normkit.torch._convert.frozen_classes import is_frozen_class
from normkit.torch._convert.handwritten import foreign_version, handwritten_version
from normkit.torch._convert.joining import JoiningScope
from normkit.torch._convert.rewrite import ITERATING_FUNCTIONS, NESTED, SCOPE
from normkit.torch._convert.source import Rewritten, rewritten
from normkit.torch._fusions.site import Fusion, Site, describe
from normkit.torch._layers import Layer
from normkit.torch._modules.calls import family_of
from normkit.torch._modules.stock import Activation

_MOST_DEPTH = 40
_MOST_TURNS = 256
_CAUGHT = "it runs in a try or with block that may catch its errors; move it out, or into a submodule"


class _Unknown:
    """A value that depends on the data, as its attributes do."""

    def __getattr__(self, name: str) -> "_Unknown":
        return vars(self).setdefault(name, _Unknown())


def _unknown(*arguments: object, **keywords: object) -> Value:
    return _Unknown()


_BUILTINS = ITERATING_FUNCTIONS | {"getattr": getattr, "hasattr": hasattr}
_CONTAINERS = (nn.ModuleList, nn.Sequential, list, tuple, range, enumerate, zip)


_VIEW = _Unknown()  # a tensor's method that only makes a view


class _Fitting:
    """Tensors have whatever shape suits. After a factor, a term is taken for its shift."""

    def residual(self, deferred: Deferred, other: Value) -> bool:
        return isinstance(other, _Unknown) and (deferred.modulation is None or deferred.modulation.shift is not None)

    def factor(self, deferred: Deferred, other: Value, first: bool) -> bool:
        return isinstance(other, _Unknown | Tensor)

    shift = factor

    def terms(self, left: Value, right: Value) -> bool:
        return isinstance(left, _Unknown) and isinstance(right, _Unknown)

    def slope(self, deferred: Deferred, weight: Value) -> bool:
        return deferred.takes_more


class Outcome(NamedTuple):
    fused: str  # such as "add + relu"; empty if nothing was
    reason: str = ""


_Visit = tuple[nn.Module, object]  # a module, and which of its methods is running


class _Return(Exception):
    pass


class _Frame:
    """One call of a rewritten function. Tests that depend on data or on the mode come out as `guess`."""

    def __init__(self, scope: "_DryScope", version: Rewritten, module: nn.Module, arguments: tuple[Value, ...]) -> None:
        self.scope, self.module, self.globals = scope, module, version.function.__globals__
        parameters = [argument.arg for argument in version.tree.args.posonlyargs + version.tree.args.args]
        self.names = dict(inspect.getclosurevars(version.function).nonlocals) if version.function.__closure__ else {}
        code = version.function.__code__
        self.names |= {name: _Unknown() for name in code.co_varnames + code.co_cellvars}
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
                    for item in (
                        itertools.islice(values, _MOST_TURNS) if isinstance(values, _CONTAINERS) else [_Unknown()]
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
                self.bind(part, value[place] if fits else _Unknown())

    def holds(self, test: ast.expr) -> bool:
        truth = _truth(self.evaluate(test))
        return self.scope.guess if truth is None else truth

    def evaluate(self, node: ast.AST) -> Value:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self.names.get(name, self.globals.get(name, _BUILTINS.get(name, _Unknown())))
            case ast.Attribute(owner, name):
                return _attribute(self.evaluate(owner), name)
            case ast.Call(ast.Attribute(ast.Name(name), method), arguments, keywords) if name == SCOPE:
                values = [self.evaluate(argument) for argument in arguments]
                named = {keyword.arg or "": self.evaluate(keyword.value) for keyword in keywords}
                return getattr(self.scope, method)(*values, **named)
            case ast.Call(ast.Name("super"), arguments):
                kind = self.evaluate(arguments[0]) if arguments else self.names.get("__class__")
                known_class = isinstance(kind, type) and isinstance(self.module, kind)
                return super(kind, self.module) if known_class else _Unknown()
            case ast.Call(ast.Call(ast.Attribute(_, "iterated")) as function, arguments):
                return self.scope.opaque(self.evaluate(function), *map(self.evaluate, arguments))
            case ast.BoolOp(ast.Or(), [ast.Call() as flush, value]) if ast.unparse(flush) == f"{SCOPE}.flush()":
                return self.evaluate(flush) or self.evaluate(value)
            case ast.IfExp(test, body, orelse):
                return self.evaluate(body if self.holds(test) else orelse)
            case ast.Compare(left, [ast.Is() | ast.IsNot() as comparison], [ast.Constant(None)]):
                value = self.evaluate(left)
                return _Unknown() if isinstance(value, _Unknown) else (value is None) == isinstance(comparison, ast.Is)
            case ast.Compare(left, [comparison], [right]) if type(comparison) in _COMPARISONS:
                pair = self.evaluate(left), self.evaluate(right)
                return _COMPARISONS[type(comparison)](*pair) if all(map(_is_setting, pair)) else _Unknown()
            case ast.UnaryOp(ast.Not(), operand):
                return _Unknown() if (truth := _truth(self.evaluate(operand))) is None else not truth
            case ast.BoolOp(joint, operands):
                decisive, outcome = isinstance(joint, ast.Or), _Unknown()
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
        return _Unknown()


def _truth(value: Value) -> bool | None:
    return bool(value) if isinstance(value, int | float | str | nn.Module | None) else None


def _is_setting(value: Value) -> bool:
    return all(map(_is_setting, value)) if type(value) is tuple else inert.is_scalar(value)


def _is_in(value: Value, values: Value) -> bool:
    return value in values if type(values) is tuple else str(value) in str(values)


_COMPARISONS = {ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.In: _is_in, ast.NotIn: lambda *pair: not _is_in(*pair)}


def _attribute(owner: Value, name: str, *default: Value) -> Value:
    """Properties run code, and the mode will change, so neither is read."""
    if isinstance(owner, nn.Module) and not hasattr(type(owner), name):
        # A class's own `__getattr__`, as diffusers' models have, will most likely find its submodules.
        with contextlib.suppress(AttributeError):
            return nn.Module.__getattr__(owner, name)
    readable = isinstance(owner, ModuleType | super) or (isinstance(owner, nn.Module) and inert.is_stored(owner, name))
    return getattr(owner, name, *default or [_Unknown()]) if readable and name != "training" else _Unknown()


def _item(container: Value, index: Value) -> Value:
    if isinstance(container, nn.ModuleDict | dict):
        return container[index] if isinstance(index, str) and index in container else _Unknown()
    is_sequence = isinstance(container, nn.ModuleList | nn.Sequential | list | tuple)
    return (
        container[index]
        if is_sequence and isinstance(index, int) and -len(container) <= index < len(container)
        else _Unknown()
    )


class _DryScope(JoiningScope):
    """The scope of a running model, in which every tensor is large enough and nothing is computed."""

    fits: Any = _Fitting()

    def __init__(self, survey: "Survey", root: nn.Module, guess: bool) -> None:
        super().__init__(root)
        self.survey, self.guess = survey, guess
        self.is_plain_call = private.has_stock_call if survey.ignores_hooks else private.is_plain_call
        self.stack: list[_Visit] = []
        self.passed: dict[Deferred, list[_Visit]] = {}  # the frames that ran while it was deferred
        self.notes: dict[Deferred, str] = {}
        self.doing = "the module returns it"

    def may_join(self, x: object, convolution: nn.Conv2d | None = None) -> bool:
        return True

    def takes(self, step: Fusion, site: Site, x: Value) -> bool:
        """The device and the mode may change, so `convert` prepares for all."""
        if not self.survey.installed_only:
            return any(step.matches(site._replace(training=mode)) for mode in (True, False))
        return step.matches(site) and bool(describe(step, site))

    def note(self, step: Fusion, site: Site, deferred: Deferred) -> None:
        self.survey.joints[site.layer].add(describe(step, site))
        self.need(self.passed[deferred] + self.stack[-1:])

    def need(self, frames: list[_Visit]) -> None:
        for module, function in frames:
            self.survey.needed[module].add(function)

    def defer(self, owner: nn.Module | None, run: Run, x: Value) -> Deferred:
        deferred = super().defer(owner, run, x)
        self.passed[deferred] = self.stack[-1:]
        return deferred

    def defer_layer(self, layer: nn.Module, forward: Value, x: Value) -> Value:
        deferred = super().defer_layer(layer, forward, x)
        if type(deferred) is not Deferred:
            reason = "its class computes its settings in properties" if self.defers else _CAUGHT
            self.survey.outcomes[layer].add(Outcome("", reason))
        return deferred

    def defer_norm(self, owner: nn.Module, run: Run, x: Value, takes_sums: bool = False) -> Deferred:
        self.doing = "another norm follows"
        deferred = super().defer_norm(owner, run, x, takes_sums)
        if deferred.convolution is not None or deferred.sum is not None:
            self.need(self.passed[x] + self.stack[-1:])
        return deferred

    def compute(self, deferred: Deferred) -> Value:
        total = deferred.sum
        if type(deferred.owner) is nn.Conv2d:
            deferred.run(deferred.owner, deferred.x, deferred)  # which may start a branch sum
        result = super().compute(deferred)
        if total is not None:
            total.result = _Unknown()
        return result

    def activate(self, deferred: Deferred, activation: Activation) -> Value:
        self.passed[deferred] = self.record(deferred, activation)[-1:]
        return super().activate(deferred, activation)

    def release(self, deferred: Deferred) -> Value:
        if deferred.is_open and deferred.activation.name is None:
            self.record(deferred, deferred.activation)
        return super().release(deferred)

    def record(self, deferred: Deferred, activation: Activation) -> list[_Visit]:
        frames = self.passed[deferred]
        steps = {"sum": deferred.sum, "modulation": deferred.modulation, "add": deferred.residual}
        fused = " + ".join(filter(None, [*(name for name, step in steps.items() if step is not None), activation.name]))
        self.survey.outcomes[deferred.owner].add(Outcome(fused, self.notes.get(deferred, "") if fused else self.doing))
        if fused or layers.has_own_forward(type(deferred.owner)):
            self.need(frames if fused else frames[:1])
        return frames

    def note_frame(self) -> None:
        for deferred in self.deferred:
            self.passed[deferred] += self.stack[-1:]

    def is_tensor(self, value: Value) -> bool:
        return True

    def can_read(self, value: Value) -> bool:
        return isinstance(value, _Unknown | Tensor | int | float)

    def expect_strides(self, deferred: Deferred, stock_kind: Kind | None) -> None:
        pass

    def route_for(self, module: nn.Module, x: Value) -> Value:
        return SimpleNamespace(run=_unknown, output=None, is_open=True, **foreign.traits(module))

    def item(self, owner: Value, index: Value) -> Value:
        if not (isinstance(owner, _Unknown) or inert.only_indexes(owner, 0)):
            self.run_unknown_code(f"a {type(owner).__name__} is indexed before what follows; do that before the norm")
        return _item(owner, index)

    def make_way(self, module: nn.Module, *inputs: Value) -> None:
        if any(earlier.owner is module for earlier in self.deferred):
            self.flush()

    def attribute(self, owner: Value, name: str) -> Value:
        if is_deferred_sum(owner) and name in liveness.METADATA:
            return _Unknown()
        owner = self.value(owner)
        if isinstance(owner, _Unknown | Tensor) and name in inert.VIEWS:
            return _VIEW
        if not isinstance(owner, _Unknown) and not inert.is_stored(owner, name):
            self.run_unknown_code(f"reading {name} runs code before what follows; read it before the norm")
        return _attribute(owner, name)

    def scalar(self, value: Value) -> Value:
        if not (isinstance(value, _Unknown) or inert.is_scalar(value)):
            self.run_unknown_code(f"a {type(value).__name__} is compared before what follows; do that before the norm")
        return value

    def container(self, value: Value) -> Value:
        if not (isinstance(value, _Unknown) or inert.is_container(value)):
            self.run_unknown_code(f"a {type(value).__name__} is tested before what follows")
        return value

    def run_unknown_code(self, reason: str) -> None:
        before, self.doing = self.doing, reason
        self.flush()
        self.doing = before

    def each(self, start: int, items: Value) -> Value:
        return items

    def is_inherited_forward(self, method: MethodType) -> bool:
        """A running layer's view has ours in this place."""
        family = family_of(method.__self__) if isinstance(method.__self__, nn.Module) else None
        return family is not None and method.__func__ in (Layer.forward, family.stock.forward)

    def multiply(self, left: Value, right: Value) -> Value:
        self.note_frame()
        return super().multiply(left, right)

    def function_version(self, function: Value) -> Value:
        return super().function_version(function) and functools.partial(rewritten, function, is_method=False)

    def add(self, left: Value, right: Value, in_place: bool) -> Value:
        self.note_frame()
        self.doing = "it is the shortcut of a sum, or is added in place to another tensor"
        result = super().add(left, right, in_place)
        self.doing = "its output is used again, or by other code"
        return result

    def method(self, x: Value, name: str) -> Value:
        self.note_frame()
        return super().method(x, name)

    def call(self, function: Value, x: Value, /, *arguments: Value, **keywords: Value) -> Value:
        self.note_frame()
        if function is _VIEW:
            return _Unknown()
        name = (
            type(function).__name__ if isinstance(function, nn.Module) else getattr(function, "__name__", "other code")
        )
        hooked = isinstance(function, nn.Module) and not private.is_plain_call(function)
        self.doing = f"{name} follows" + (", and has hooks" if hooked else "")
        if isinstance(function, nn.Module) and family_of(function) and not self.defers:
            self.survey.outcomes[function].add(Outcome("", _CAUGHT))
        plain = isinstance(function, nn.Module) and self.defers and self.is_plain_call(function)
        if plain and "forward" not in function.__dict__ and self.conversion_of(function):
            return self.enter(function, type(function).forward, x, arguments, keywords)  # as it will be, once converted
        result = super().call(function, x, *arguments, **keywords)
        self.doing = "its output is used again, or by other code"
        return result

    def starts_recomputing(self) -> bool:
        return False

    def passes_through(self, module: nn.Module) -> bool:
        if known.rate_of(module):
            for deferred in self.deferred:
                self.notes[deferred] = f"only while {type(module).__name__} is off"
        return known.rate_of(module) is not None or known.is_identity(module)

    def conversion_of(self, module: nn.Module) -> Value:
        """Its `version` is the original function, which `enter` takes."""
        # Wrappers come and go, as hooks do.
        conversion = install.conversion_of(module) if self.survey.ignores_hooks else super().conversion_of(module)
        if "forward" in module.__dict__ and (conversion is None or conversion.version is None):
            return conversion
        may_enter = len(self.stack) <= _MOST_DEPTH and self.survey.may_enter(module)
        return SimpleNamespace(version=type(module).forward) if may_enter else None

    def method_version(self, owner: Value, function: Value) -> Value:
        conversion = self.conversion_of(owner) if isinstance(owner, nn.Module) else None
        if conversion is None or conversion.version is None or not isinstance(function, FunctionType):
            return None
        if function is getattr(install.conversion_of(owner), "forward", None):
            return conversion.version
        is_pytorchs = str(function.__module__).startswith("torch.")
        return None if is_pytorchs or isinstance(rewritten(wrappers.innermost(function)), str) else function

    def enter(
        self, module: nn.Module, version: Any, x: Value, arguments: tuple[Value, ...], keywords: dict[str, Value]
    ) -> Value:
        """Here `version` is the original function, or a handwritten version."""
        self.survey.entered.add(module)
        self.stack.append((module, version))
        self.note_frame()
        outer, self.owner, result = self.owner, module, None
        source = self.source_of(module, version)
        if isinstance(source, Rewritten):
            decorated = not isinstance(version, functools.partial) and wrappers.innermost(version) is not version
            try:
                first = self.settle(x) if decorated else x if source.takes_deferred else self.value(x)
                _Frame(self, source, module, (first, *arguments)).run(source.tree.body)
            except _Return as returned:
                result = self.settle(returned.args[0]) if decorated else returned.args[0]
        else:
            result = source(module, self, x)
        self.stack.pop()
        self.owner, self.defers = outer, True
        return result

    def source_of(self, module: nn.Module, version: Any) -> Any:
        if isinstance(version, functools.partial):
            return version()
        if str(version.__module__).startswith("normkit."):
            return version
        if version is type(module).forward and _is_foreign(module):
            return foreign_version
        handwritten = handwritten_version(type(module)) if version is type(module).forward else None
        return handwritten or rewritten(wrappers.innermost(version))

    def opaque(self, function: Value, /, *arguments: Value, **keywords: Value) -> Value:
        if function is getattr and isinstance(arguments[1], str):
            return _attribute(*arguments)
        if isinstance(function, MethodType) and inert.iterates_plainly(function) and not (arguments or keywords):
            return list(function())
        if any(function is iterate for iterate in ITERATING_FUNCTIONS.values()) and not keywords:
            fit = int if function is range else (nn.ModuleList, nn.Sequential, list, tuple)
            if all(isinstance(argument, fit) for argument in arguments):
                return function(*arguments)
        return _Unknown()


def _is_foreign(module: nn.Module) -> bool:
    conversion = install.conversion_of(module)
    return conversion is not None and conversion.version is foreign_version


class Survey:
    """`installed_only` follows the model as it runs now; otherwise, as it could."""

    def __init__(self, model: nn.Module, installed_only: bool, ignores_hooks: bool = False) -> None:
        self.installed_only, self.ignores_hooks = installed_only, ignores_hooks
        self.outcomes: dict[nn.Module, set[Outcome]] = defaultdict(set)
        self.needed: dict[nn.Module, set[object]] = defaultdict(set)  # the functions of each module that take part
        self.joints: dict[nn.Module, set[str]] = defaultdict(set)
        self.entered: set[nn.Module] = set()
        self.has_norm: dict[nn.Module, bool] = {}
        for module in model.modules():
            if module not in self.entered and self.may_enter(module):
                for guess in (True, False):
                    scope = _DryScope(self, module, guess)
                    result = scope.enter(module, type(module).forward, _Unknown(), (), {})
                    scope.doing = "the module returns it"
                    scope.settle(result)

    def contains_norm(self, module: nn.Module) -> bool:
        if module not in self.has_norm:
            own = layers.is_norm(module) or _is_foreign(module) or is_frozen_class(type(module))
            self.has_norm[module] = own or any(self.contains_norm(child) for child in module.children())
        return self.has_norm[module]

    def may_enter(self, module: nn.Module) -> bool:
        kind, conversion = type(module), install.conversion_of(module)
        if not self.contains_norm(module) or (layers.is_norm(module) and not layers.has_own_forward(kind)):
            return False
        if install.obstacle(module) or (not _is_foreign(module) and install.why_not_rewritten(kind)):
            return False
        if conversion is None:
            # timm's norm + activation has no version without its family.
            return not self.installed_only and not known.applies_activation(kind)
        if self.installed_only:
            return conversion.fuses and install.runs_conversion(module)
        return self.ignores_hooks or install.runs_conversion(module)
