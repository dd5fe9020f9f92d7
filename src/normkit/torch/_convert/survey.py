"""Follows a model's code without data, to see what each norm would be fused with.

It steps through the rewritten syntax trees with a `JoiningScope` that computes nothing. The outcome only
chooses where to install and what `explain` says: every real call decides again for itself.
"""

import functools
from collections import defaultdict
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor, nn

from normkit._core.settings import Kind
from normkit.torch._compat import private
from normkit.torch._convert import foreign, inert, install, known, layers, liveness, wrappers
from normkit.torch._convert.conversion import Value, installed
from normkit.torch._convert.deferring import Deferred, Run, is_deferred_sum
from normkit.torch._convert.dry_run import Frame, Return, Unknown, attribute_of, item_of
from normkit.torch._convert.frozen_classes import is_frozen_class
from normkit.torch._convert.handwritten import foreign_version, handwritten_version
from normkit.torch._convert.joining import JoiningScope
from normkit.torch._convert.rewrite import ITERATING_FUNCTIONS
from normkit.torch._convert.source import Rewritten, rewritten
from normkit.torch._fusions.site import Fusion, Site, describe
from normkit.torch._layers import Layer
from normkit.torch._modules.calls import family_of, has_own_forward
from normkit.torch._modules.stock import Activation

_MOST_DEPTH = 40
_CAUGHT = "it runs in a try or with block that may catch its errors; move it out, or into a submodule"


def _unknown(*arguments: object, **keywords: object) -> Value:
    return Unknown()


_VIEW = Unknown()  # a tensor's method that only makes a view


class _Fitting:
    """Tensors have whatever shape suits. After a factor, a term is taken for its shift."""

    def residual(self, deferred: Deferred, other: Value) -> bool:
        return isinstance(other, Unknown) and (deferred.modulation is None or deferred.modulation.shift is not None)

    def factor(self, deferred: Deferred, other: Value, first: bool) -> bool:
        return isinstance(other, Unknown | Tensor)

    shift = factor

    def terms(self, left: Value, right: Value) -> bool:
        return isinstance(left, Unknown) and isinstance(right, Unknown)

    def slope(self, deferred: Deferred, weight: Value) -> bool:
        return deferred.takes_more


class Outcome(NamedTuple):
    fused: str  # such as "add + relu"; empty if nothing was
    reason: str = ""


_Visit = tuple[nn.Module, object]  # a module, and which of its methods is running


class _DryScope(JoiningScope):
    """The scope of a running model, in which every tensor is large enough and nothing is computed."""

    fits: Any = _Fitting()
    is_tensor: Any = staticmethod(lambda value: True)

    def __init__(self, survey: "Survey", root: nn.Module, guess: bool) -> None:
        super().__init__(root)
        self.survey, self.guess, self.opaque, self.replays = survey, guess, _without_running, False
        self.is_plain_call = private.has_stock_call if survey.ignores_hooks else private.is_plain_call
        self.stack: list[_Visit] = []
        self.passed: dict[Deferred, list[_Visit]] = {}  # the frames that ran while it was deferred
        self.notes: dict[Deferred, str] = {}
        self.doing = "the module returns it"

    def may_join(self, x: object, convolution: nn.Conv2d | None = None) -> bool:
        return True

    def takes(self, step: Fusion, site: Site, x: Value) -> bool:
        """The device, the mode and what trains may change, so `convert` prepares for all."""
        if not self.survey.installed_only:
            return any(step.matches(site._replace(training=mode, gamma_trains=False)) for mode in (True, False))
        return step.matches(site) and bool(describe(step, site))

    def note(self, step: Fusion, site: Site, deferred: Deferred) -> None:
        self.survey.joints[site.layer].add(describe(step, site))
        self.need(self.passed[deferred] + self.running())

    def running(self) -> list[_Visit]:
        """The frame at hand, and its callers up to a `forward`: only rewritten code enters another method."""
        frames = []
        for module, function in reversed(self.stack):
            frames.append((module, function))
            if function is type(module).forward:
                break
        return frames

    def need(self, frames: list[_Visit]) -> None:
        for module, function in frames:
            self.survey.needed[module].add(function)

    def defer(self, owner: nn.Module | None, run: Run, x: Value, is_open: bool = False) -> Deferred:
        deferred = super().defer(owner, run, x, is_open)
        self.passed[deferred] = self.running()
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
            self.need(self.passed[x] + self.running())
        return deferred

    def compute(self, deferred: Deferred) -> Value:
        total = deferred.sum
        if type(deferred.owner) is nn.Conv2d:
            deferred.run(deferred.owner, deferred.x, deferred)  # which may start a branch sum
        result = super().compute(deferred)
        if total is not None:
            total.result = Unknown()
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
        if fused or has_own_forward(type(deferred.owner)):
            self.need(frames if fused else frames[:1])
        return frames

    def note_frame(self) -> None:
        for deferred in self.deferred:
            self.passed[deferred] += self.running()

    def can_read(self, value: Value) -> bool:
        return isinstance(value, Unknown | Tensor | int | float)

    def expect_strides(self, deferred: Deferred, stock_kind: Kind) -> None:
        pass

    def route_for(self, module: nn.Module, x: Value) -> Value:
        return SimpleNamespace(run=_unknown, output=None, is_open=True, **foreign.traits(module))

    def item(self, owner: Value, index: Value) -> Value:
        if not (isinstance(owner, Unknown) or inert.only_indexes(owner, 0)):
            self.run_unknown_code(f"a {type(owner).__name__} is indexed before what follows; do that before the norm")
        return item_of(owner, index)

    def make_way(self, module: nn.Module, *inputs: Value) -> None:
        if any(earlier.owner is module for earlier in self.deferred):
            self.flush()

    def attribute(self, owner: Value, name: str) -> Value:
        if is_deferred_sum(owner) and name in liveness.METADATA:
            return Unknown()
        owner = self.value(owner)
        if isinstance(owner, Unknown | Tensor) and name in inert.VIEWS:
            return _VIEW
        if not isinstance(owner, Unknown) and not inert.is_stored(owner, name):
            self.run_unknown_code(f"reading {name} runs code before what follows; read it before the norm")
        return attribute_of(owner, name)

    def scalar(self, value: Value) -> Value:
        if not (isinstance(value, Unknown) or inert.is_scalar(value)):
            self.run_unknown_code(f"a {type(value).__name__} is compared before what follows; do that before the norm")
        return value

    def container(self, value: Value) -> Value:
        if not (isinstance(value, Unknown) or inert.is_container(value)):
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
            return Unknown()
        hooked = isinstance(function, nn.Module) and not private.is_plain_call(function)
        self.doing = f"{_name_of(function)} follows" + (", and has hooks" if hooked else "")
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

    def conversion_of(self, module: nn.Module, if_current: bool = True) -> Value:
        """Its `version` is the original function, which `enter` takes."""
        # Wrappers come and go, as hooks do.
        conversion = install.conversion_of(module) if self.survey.ignores_hooks else installed(module)
        if "forward" in module.__dict__ and (conversion is None or conversion.version is None):
            return conversion
        may_enter = len(self.stack) <= _MOST_DEPTH and self.survey.may_enter(module)
        return SimpleNamespace(version=type(module).forward, is_layer=True, fuses=True) if may_enter else None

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
        self.survey.entered.add((module, self.guess))
        self.stack.append((module, version))
        self.note_frame()
        outer, self.owner, result = self.owner, module, None
        source = self.source_of(module, version)
        if isinstance(source, Rewritten):
            decorated = not isinstance(version, functools.partial) and wrappers.innermost(version) is not version
            try:
                first = self.settle(x) if decorated else x if source.takes_deferred else self.value(x)
                Frame(self, source, module, (first, *arguments)).run(source.tree.body)
            except Return as returned:
                result = self.settle(returned.args[0]) if decorated else returned.args[0]
        else:
            result = source(module, self, x)
        self.stack.pop()
        self.note_frame()  # the caller may do no more than return what it got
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


def _name_of(function: Value) -> str:
    name = type(function).__name__ if isinstance(function, nn.Module) else getattr(function, "__name__", None)
    return name if isinstance(name, str) else "other code"


def _without_running(function: Value, /, *arguments: Value, **keywords: Value) -> Value:
    if function is getattr and isinstance(arguments[1], str):
        return attribute_of(*arguments)
    if isinstance(function, MethodType) and inert.iterates_plainly(function) and not (arguments or keywords):
        return list(function())
    if any(function is iterate for iterate in ITERATING_FUNCTIONS.values()) and not keywords:
        fit = int if function is range else (nn.ModuleList, nn.Sequential, list, tuple)
        if all(isinstance(argument, fit) for argument in arguments):
            return function(*arguments)
    return Unknown()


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
        self.entered: set[tuple[nn.Module, bool]] = set()  # with each guess, as one may return before it gets there
        self.has_norm: dict[nn.Module, bool] = {}
        for module in model.modules():
            for guess in (True, False):
                if (module, guess) not in self.entered and self.may_enter(module):
                    scope = _DryScope(self, module, guess)
                    result = scope.enter(module, type(module).forward, Unknown(), (), {})
                    scope.doing = "the module returns it"
                    scope.settle(result)

    def contains_norm(self, module: nn.Module) -> bool:
        if module not in self.has_norm:
            own = layers.is_norm(module) or _is_foreign(module) or is_frozen_class(type(module))
            self.has_norm[module] = own or any(self.contains_norm(child) for child in module.children())
        return self.has_norm[module]

    def may_enter(self, module: nn.Module) -> bool:
        kind, conversion = type(module), install.conversion_of(module)
        if not self.contains_norm(module) or (layers.is_norm(module) and not has_own_forward(kind)):
            return False
        if install.obstacle(module) or (not _is_foreign(module) and install.why_not_rewritten(kind)):
            return False
        if conversion is None:
            # timm's norm + activation has no version without its family.
            return not self.installed_only and not known.applies_activation(kind)
        if self.installed_only:
            return conversion.fuses and install.runs_conversion(module)
        return self.ignores_hooks or install.runs_conversion(module)
