"""Decides once for each block and shape: a scope that notes what the block's code reads, and the steps that it takes.

A block has a replay only if its code is seen whole, tests nothing but settings, and calls nothing that could change
one. Any other runs in a scope each time, and the blocks inside it have replays of their own.
"""

import functools
import operator
from collections import Counter
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from normkit._core.call import ARRAYS
from normkit.torch._compat import private
from normkit.torch._convert import inert, known, layers
from normkit.torch._convert.conversion import LOW_MEMORY, NOT_REPLAYED, Value, Version
from normkit.torch._convert.deferring import Deferred, run_sum
from normkit.torch._convert.guards import is_constant
from normkit.torch._convert.handwritten import norm_then_activation
from normkit.torch._convert.joining import JoiningScope
from normkit.torch._convert.replay import DeferredNorm, NormStep, Replay, Step
from normkit.torch._convert.rewrite import SCOPE
from normkit.torch._convert.scope import Scope, call_method, is_open, run_in_turn
from normkit.torch._convert.source import version_of_function
from normkit.torch._fusions.site import may_join
from normkit.torch._modules import stock
from normkit.torch._modules.calls import CONVERSION
from normkit.torch._run import plain

_ARITHMETIC = (operator.add, operator.iadd, operator.mul, call_method)
_BUILDING = ("__annotate_func__", "__init__", "reset_parameters", "extra_repr")
_fused_with = operator.attrgetter("activation", "residual", "modulation")
_grad_enabled = torch.is_grad_enabled


class _Written(NamedTuple):
    """How the block's code spelled a norm and its addition."""

    forward: Value
    steps_before: int
    on_left: bool = True
    in_place: bool = False


def _defer_again(layer: nn.Module, written: _Written, scope: Scope, x: Tensor, residual: Tensor | None = None) -> Value:
    y = scope.defer_layer(layer, written.forward, x)
    if residual is None:
        return y
    return scope.add(y, residual, written.in_place) if written.on_left else scope.add(residual, y, False)


def _decide_again(
    replay: Replay, layer: nn.Module, written: _Written, activation: stock.Activation, norm: Any, x: Tensor,
    residual: Tensor | None,
) -> Value:  # fmt: skip
    replay.is_stale, scope = True, Scope(layer)
    y = _defer_again(layer, written, scope, x, residual)
    if activation.name is not None and is_open(y):
        return scope.activate(y, activation)
    return plain.finish(norm, scope.settle(y), None, None)


def _is_pytorchs_leaf(module: nn.Module) -> bool:
    """Or of a subclass that only builds it differently."""
    classes = type(module).__mro__
    base = next(kind for kind in classes if kind.__module__.startswith("torch.nn.modules."))
    added = [entry for kind in classes[: classes.index(base)] for entry in vars(kind).items()]
    # Each version of Python notes more facts on every class, such as `__firstlineno__`.
    added = [(name, value) for name, value in added if hasattr(value, "__get__") or callable(value) or name[:2] != "__"]
    overrides = any(
        isinstance(value, property) or (hasattr(base, name) and name not in _BUILDING) for name, value in added
    )
    is_plain = private.is_plain_call(module) and "forward" not in module.__dict__
    is_pytorchs = not overrides and str(type(module).forward.__module__).startswith("torch.nn.modules.")
    return is_pytorchs and is_plain and next(module.children(), None) is None


def _alone(layer: nn.Module, scope: Scope, x: Value) -> Value:
    return scope.defer_layer(layer, layer.forward, x)


def _own_version(module: nn.Module, function: Any) -> Version | None:
    """Of a model's own code that `convert` has left alone."""
    if function is known.SEQUENTIAL_FORWARD:
        return run_in_turn
    if layers.is_norm(module) or (CONVERSION in module.__dict__ and function is type(module).forward):
        return None
    return version_of_function(function, is_method=True)


def _is_operator(function: Any) -> bool:
    if type(function) is FunctionType and function.__module__ == "torch.nn.functional":
        return True
    is_pytorchs = type(function) is BuiltinFunctionType and str(function.__module__).split(".")[0] == "torch"
    return is_pytorchs or type(function) is MethodDescriptorType or any(function is other for other in _ARITHMETIC)


def can_start_from(x: Tensor) -> bool:
    return stock.is_ordinary(x) and not (x.is_meta or may_join(x))


class Recorder(JoiningScope):
    """Once it has given up, it is a scope like any other."""

    def __init__(self, owner: nn.Module, x: Tensor | Deferred) -> None:
        super().__init__(owner)
        self.replay, self.opaque, self.replays, self.is_whole = Replay(), self.take_step, False, True
        self.guards, self.numbers = self.replay.guards, WeakIdKeyDictionary()
        self.arriving: tuple[Deferred, tuple[object, ...]] | None = None  # with what was fused before the block
        if isinstance(x, Deferred):
            self.deferred, self.arriving = [x], (x, _fused_with(x))
        else:
            self.start_from(x)
        self.written: dict[Deferred, _Written] = {}
        self.new_outputs: set[int] = set()
        self.norms: list[tuple[NormStep, int]] = []

    def require(self, condition: object) -> None:
        if not condition:
            self.is_whole, self.replays = False, True

    def start_from(self, x: Tensor) -> None:
        self.require(can_start_from(x))
        if self.is_whole:
            self.replay.matches, self.numbers[x] = private.matcher(x), 0

    def finished(self, result: Value) -> Replay | None:
        self.opaque = operator.call  # or only the garbage collector would free this
        steps = self.replay.steps
        if self.deferred:
            self.note_ending(result)
        else:
            self.require(self.number_of(result) == len(steps))
        if not (self.is_whole and steps):
            return None
        uses = Counter(number for step in steps for number in (step.first, step.second))
        for norm, number in self.norms if not _grad_enabled() else ():
            # Only a CPU gains from writing what it has just read.
            norm.in_place = number in self.new_outputs and uses[number] == 1 and norm.plan.x.device.type == "cpu"
        self.replay.finish()
        return self.replay

    # What the code reads

    def unknown(self) -> None:
        self.require(False)
        self.flush()

    def start_loop(self) -> int:
        self.require(False)
        return super().start_loop()

    def start_block(self) -> bool:
        self.require(False)
        return super().start_block()

    def item(self, owner: Value, index: Value) -> Value:
        self.require(False)
        return super().item(owner, index)

    def scalar(self, value: Value) -> Value:
        self.require(is_constant(value))
        return super().scalar(value)

    def container(self, value: Value) -> Value:
        if type(value) is nn.Sequential:
            self.guards.add(len, value)
        else:
            self.require(is_constant(value) or inert.is_plain_module(type(value)))
        return super().container(value)

    def attribute(self, owner: Value, name: str) -> Value:
        value = super().attribute(owner, name)
        is_method = type(value) is BuiltinFunctionType and self.number_of(value.__self__) is not None
        self.require(self.is_whole and (is_method or self.guards.on_attribute(owner, name, value)))
        return value

    def call(self, function: Value, x: Value, /, *arguments: Value, **keywords: Value) -> Value:
        if self.is_whole and isinstance(function, nn.Module):
            self.guards.on_call(function)
            if next(function.children(), None) is None and type(function) not in known.READERS:
                self.require(self.guards.on_settings(function))
        return super().call(function, x, *arguments, **keywords)

    def enter(
        self, module: Value, version: Any, x: Value, arguments: tuple[Value, ...], keywords: dict[str, Value]
    ) -> Value:
        self.guards.on_entries(module, (CONVERSION, LOW_MEMORY))
        if version is run_in_turn:
            self.guards.add(tuple, module)
        elif version not in (norm_then_activation, _alone):
            self.require(SCOPE in version.__code__.co_varnames and set(version.__code__.co_freevars) <= {"__class__"})
            self.guards.on_globals(version)
        return super().enter(module, version, x, arguments, keywords)

    def may_join(self, x: object, convolution: nn.Conv2d | None = None) -> bool:
        self.require(not (may := may_join(x, convolution)))
        return may

    def make_way(self, module: nn.Module, *inputs: Value) -> None:
        """The order of two norms depends on whether they share statistics."""
        if isinstance(module, private.TrackingBase):
            for layer in (module, *(deferred.owner for deferred in self.deferred if deferred.owner is not None)):
                self.guards.on_tensors(layer)
        super().make_way(module, *inputs)

    def defer_layer(self, layer: nn.Module, forward: Value, x: Value) -> Value:
        self.require(self.guards.on_settings(layer))
        deferred = super().defer_layer(layer, forward, x)
        if type(deferred) is Deferred:
            self.written[deferred] = _Written(forward, steps_before=len(self.replay.steps))
        return deferred

    def add(self, left: Value, right: Value, in_place: bool) -> Value:
        result = super().add(left, right, in_place)
        if type(result) is Deferred and result in self.written:
            self.written[result] = self.written[result]._replace(on_left=result is left, in_place=in_place)
        return result

    # The steps

    def number_of(self, value: Value) -> int | None:
        return self.numbers.get(value) if type(value) is Tensor else None

    def take_step(self, function: Value, /, *arguments: Value, **keywords: Value) -> Value:
        may_look = self.is_whole and not self.deferred and len(arguments) == 1 and not keywords
        if may_look and (result := self.look_inside(function, arguments[0])) is not NOT_REPLAYED:
            return result
        result = function(*arguments, **keywords)
        if function is getattr and type(arguments[1]) is str:
            self.require(self.guards.on_attribute(arguments[0], arguments[1], result))
            return result
        if not (self.is_whole and type(result) is Tensor):
            self.require(False)
        elif self.arriving is not None:
            # A replay starts from the tensor, so the block must have no use for more than that.
            (x, fused), self.arriving = self.arriving, None
            self.require(function is x.run and arguments[-1] is x and all(map(operator.is_, _fused_with(x), fused)))
            self.start_from(result)
        elif function is stock.run_layer or function is stock.run_own_layer:
            self.note_norm(*arguments)
        elif function is run_sum:
            self.note_operation(operator.add, (arguments[1], arguments[2].shortcut), {}, result)
        else:
            self.note_operation(function, arguments, keywords, result)
        if self.is_whole:
            self.numbers[result] = len(self.replay.steps)
        return result

    def look_inside(self, function: Value, x: Value) -> Value:
        """Runs a module or a method that a scope would only call, with nothing fused that would not be."""
        module = function.__self__ if type(function) is MethodType else function
        if not isinstance(module, nn.Module) or type(x) is not Tensor:
            return NOT_REPLAYED
        conversion, version = self.conversion_of(module), None
        if module is not function:
            is_helper = function.__name__ != "forward" and function.__func__ is getattr(
                type(module), function.__name__, None
            )
            conversion, version = None, _own_version(module, function.__func__) if is_helper else None
        elif not private.is_plain_call(module):
            return NOT_REPLAYED
        elif "forward" not in module.__dict__:
            if known.is_identity(module):
                return x
            version = _own_version(module, type(module).forward)
        elif conversion is not None and conversion.fuses and LOW_MEMORY not in module.__dict__:
            version = None if conversion.is_spared(module, x) else conversion.version or _alone
        if version is None:
            return NOT_REPLAYED
        defers, self.defers = self.defers, conversion is not None
        result = self.settle(self.enter(module, version, x, (), {}))
        self.defers = defers
        return result

    def note_step(self, run: Value, *tensors: Value) -> None:
        first, *others = numbers = list(map(self.number_of, tensors))
        self.require(None not in numbers)
        self.replay.steps.append(Step(run, first or 0, others[0] if others else None))

    def note_norm(self, layer: nn.Module, x: Tensor, deferred: Deferred) -> None:
        call, written = deferred.call, self.written.pop(deferred, None)
        if written is None or call is None or not call.is_direct or call.renorm or call.shortcut is not None:
            return self.require(False)
        again = functools.partial(_decide_again, self.replay, layer, written, deferred.activation, call.norm)
        norm = NormStep(layer, call, again)
        as_replayed = norm.describe(x, call.residual)
        self.require(all(getattr(as_replayed, name) is getattr(call, name) for name in ARRAYS))
        self.require(not getattr(layer, "_synchronized", False))  # a process group may yet be made
        self.note_deferred(norm.run, written, x, call.residual)
        self.norms.append((norm, self.replay.steps[-1].first))

    def note_ending(self, result: Value) -> None:
        """A block's last norm stays deferred, as the code around the block may have more to fuse with it."""
        self.require(is_open(result) and self.deferred == [result] and result in self.written)
        self.require(self.norms)  # or the guards would cost more than the replay saves
        self.require(self.is_whole and result.modulation is result.shortcut is result.convolution is None)
        if self.is_whole:
            self.replay.ending = functools.partial(_defer_again, result.owner, self.written[result])
            self.note_deferred(lambda *tensors: tensors, self.written[result], result.x, result.residual)

    def note_deferred(self, run: Value, written: _Written, x: Tensor, residual: Tensor | None) -> None:
        if during := range(written.steps_before, len(self.replay.steps)):
            self.replay.deferred.append(DeferredNorm(written.forward, self.number_of(x) or 0, during))
        self.note_step(run, x, *() if residual is None else [residual])

    def note_operation(
        self, function: Value, arguments: tuple[Value, ...], keywords: dict[str, Value], result: Tensor
    ) -> None:
        if type(function) is BuiltinFunctionType and type(function.__self__) is Tensor:
            function, arguments = getattr(Tensor, function.__name__), (function.__self__, *arguments)
        module: Any = function.__self__ if type(function) is MethodType and function.__name__ == "forward" else function
        is_module = isinstance(module, nn.Module)
        self.require(_is_pytorchs_leaf(module) if is_module else _is_operator(function))
        count = 1 + (len(arguments) > 1 and isinstance(arguments[1], Tensor))
        settings = arguments[count:]
        self.require(is_constant((*settings, *keywords.values())))
        if not self.is_whole:
            return
        if result in self.numbers:
            # Whether any other gives its input back may depend on the input.
            activation = (
                known.module_activation(module)
                if is_module
                else known.function_activation(function, settings, keywords)
            )
            is_in_place = function is operator.iadd or (function is call_method and settings[0].endswith("_"))
            self.require(activation is not None or is_in_place)
        if is_module:
            self.guards.on_call(module)
        run = module.forward if is_module else function
        bound = (lambda *tensors: run(*tensors, *settings, **keywords)) if settings or keywords else run
        self.note_step(bound, *arguments[:count])
        if type(module) in known.PRODUCTS:
            self.new_outputs.add(len(self.replay.steps))
