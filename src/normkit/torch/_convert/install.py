"""Gives one module a forward of normkit's, as an attribute of that instance. Its class is not touched.

Other libraries wrap, replace and unwrap that attribute, so nothing is read from it. The module's `Conversion` says
what to run, and a forward is ours only by identity. One that outlives its conversion runs what it stood for.
"""

import functools
import inspect
import itertools
from collections.abc import Iterable
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from normkit import _moved
from normkit.torch._compat import patches, private
from normkit.torch._convert import editions, foreign, layers, wrappers
from normkit.torch._convert.aliases import called_alias
from normkit.torch._convert.compiling import CompiledScope
from normkit.torch._convert.conversion import (
    LOW_MEMORY,
    NOT_REPLAYED,
    REPLAYS,
    Conversion,
    Value,
    Version,
    installed,
    restore_forward,
)
from normkit.torch._convert.handwritten import foreign_version, handwritten_version
from normkit.torch._convert.joining import JoiningScope
from normkit.torch._convert.lookalike import lookalike
from normkit.torch._convert.replay_cache import Replays
from normkit.torch._convert.scope import Scope, run_in_turn
from normkit.torch._convert.source import rewritten
from normkit.torch._convert.tracing import TracedScope
from normkit.torch._modules import calls, half, interception, stock
from normkit.torch._modules.calls import CONVERSION, RECOMPUTED, Family, has_own_forward
from normkit.torch._run import recomputation
from normkit.torch._run.checks import refuse_to_script

__getattr__ = _moved.finder(__name__)

MethodName = tuple[str, str]  # of the class that defines it, and its own
_is_compiling, _grad_enabled = torch.compiler.is_compiling, torch.is_grad_enabled
_in_dynamo = torch.compiler.is_dynamo_compiling


def conversion_of(module: nn.Module) -> Conversion | None:
    return module.__dict__.get(CONVERSION)


def runs_conversion(module: nn.Module) -> bool:
    """Also through wrappers, as far as they say what they wrap."""
    conversion, forward = conversion_of(module), module.__dict__.get("forward")
    if conversion is None or forward is None:
        return False
    reached = [inspect.unwrap(forward), *(module.__dict__[name] for name in _kept_forwards(module))]
    return any(getattr(inner, "__func__", inner) is conversion.forward for inner in reached)


def _kept_forwards(module: nn.Module) -> list[str]:
    """Where a wrapper that is given the module finds the forward that it wraps, as accelerate's hooks do."""
    forward = module.__dict__.get("forward")
    if not (isinstance(forward, functools.partial) and any(argument is module for argument in forward.args)):
        return []
    functions = type(module).forward, getattr(conversion_of(module), "forward", None)
    bound = [(name, value) for name, value in module.__dict__.items() if isinstance(value, MethodType)]
    return [name for name, method in bound if method.__self__ is module and method.__func__ in functions]


def _wraps_own_forward(module: nn.Module) -> bool:
    inner = wrappers.innermost(module.__dict__["forward"])
    return isinstance(inner, MethodType) and inner.__self__ is module and inner.__func__ is type(module).forward


def obstacle(module: nn.Module) -> str | None:
    """Why the module cannot be given a forward."""
    kind = type(module)
    if "forward" in module.__dict__ and not (
        conversion_of(module) or _kept_forwards(module) or _wraps_own_forward(module)
    ):
        return "its forward was replaced on the instance; convert the model before wrapping it"
    pickles_itself = kind.__reduce__ is not object.__reduce__ or kind.__reduce_ex__ is not object.__reduce_ex__
    if isinstance(module, torch.jit.ScriptModule) or pickles_itself or hasattr(kind, "__getnewargs_ex__"):
        return "it is a generated module; convert the model before tracing or scripting it"
    return None


def why_not_rewritten(kind: Any) -> str | None:
    version = handwritten_version(kind) or rewritten(wrappers.innermost(kind.forward))
    return f"its forward was left alone, because {version}" if isinstance(version, str) else None


def _optional_as(kind: Any, family: Family | None, is_layer: bool) -> str | None:
    if is_layer:
        return "foreign norm" if family is None and kind not in foreign.REGISTERED else None
    only_fuses = layers.stock_family(kind) is None and handwritten_version(kind) in (None, run_in_turn)
    return "block" if only_fuses else None


@private.only_inlined(callees_too=True)
def _run_version(version: Version, module: nn.Module, fuses: bool, arguments: Value, keywords: Value) -> Value:
    if _is_compiling():
        scope: Scope = (TracedScope if _grad_enabled() else CompiledScope)(module, fuses)
        return scope.settle(version(module, scope, *arguments, **keywords))
    scope = (JoiningScope if _grad_enabled() else Scope)(module, fuses)
    try:
        return scope.settle(version(module, scope, *arguments, **keywords))
    except Exception:
        scope.finish_after_error()
        raise


@private.only_inlined(callees_too=False)
def _run_block(conversion: Conversion, module: nn.Module, arguments: Value, keywords: Value) -> Value:
    version, fuses = conversion.version, conversion.fuses
    assert version is not None
    if not _in_dynamo() and private.frame_compiler() is not None:
        # A graph broke in here. The compiler can split the block's own code around that, but not a scope's.
        if conversion.optional_as == "block":
            return type(module).forward(module, *arguments, **keywords)
    elif fuses and len(arguments) == 1 and not keywords and type(arguments[0]) is Tensor:
        y = module.__dict__[REPLAYS].run(module, version, arguments[0])
        if y is not NOT_REPLAYED:
            return y
    return _run_version(version, module, fuses, arguments, keywords)


def _decorated_version(function: Any, inner: Any) -> Version | None:
    """The decorators see no deferred value, and what they wrap runs in a scope of its own."""
    version = _rewritten_version(inner)
    if version is None:
        return None

    def heart(module: Any, arguments: tuple[Value, ...], keywords: dict[str, Value]) -> Value:
        return _run_version(version, module, True, arguments, keywords)

    chain = wrappers.around(function, lookalike(inner, heart))
    return lambda self, scope, *arguments, **keywords: chain(self, *map(scope.settle, arguments), **keywords)


def _rewritten_version(function: Any) -> Version | None:
    if (inner := wrappers.innermost(function)) is not function:
        return _decorated_version(function, inner)
    version = rewritten(function)
    if isinstance(version, str):
        return None
    if version.takes_deferred:
        return version.function
    return lambda self, scope, *arguments, **keywords: version.function(
        self, scope, *map(scope.value, arguments), **keywords
    )


def _version_of_forward(kind: Any, family: Family | None, is_layer: bool) -> Version | None:
    if is_layer and family is None:
        return foreign_version
    if family is not None and not has_own_forward(kind):
        return None
    original = kind.forward
    version = handwritten_version(kind) or _rewritten_version(original)
    if family is None and version is None:
        return lambda self, scope, *arguments, **keywords: original(self, *map(scope.settle, arguments), **keywords)
    if family is None or not layers.calls_inherited_forward(kind):
        return version
    if version is None:
        return lambda self, scope, *arguments, **keywords: original(
            layers.view_of(self), *map(scope.settle, arguments), **keywords
        )
    return lambda self, scope, *arguments, **keywords: version(layers.view_of(self), scope, *arguments, **keywords)


def _follow_class(module: nn.Module, conversion: Conversion) -> bool:
    """Sharding gives a module a subclass, whose base may wrap the forward once more. Reloading gives it new code."""
    forward: Any = type(module).forward
    if conversion.family is not None and layers.family_for(type(module)) is None:
        return False
    if wrappers.innermost(forward) is not wrappers.innermost(conversion.original):
        return False
    install(module, method_names(type(module), conversion.methods), conversion.fuses, conversion.is_layer)
    return True


@functools.lru_cache(maxsize=4096)
def _forward_in_place_of(original: Any) -> FunctionType:
    def run(module: Any, arguments: tuple[Value, ...], keywords: dict[str, Value]) -> Value:
        if not _in_dynamo() and (alias := called_alias(module, depth=2)) is not None:
            module = _take_over(module, alias)
        conversion = module.__dict__.get(CONVERSION)
        if conversion and conversion.optional_as and arguments and conversion.is_spared(module, arguments[0]):
            return type(module).forward(module, *arguments, **keywords)
        if conversion is None or not conversion.stands_for(type(module).forward):
            if conversion is None or _is_compiling() or not _follow_class(module, conversion):
                # Whoever kept a plain module's forward would still have the function that it was then.
                is_looked_up = getattr(module.__dict__.get("forward"), "__func__", None) is forward
                return (type(module).forward if is_looked_up else original)(module, *arguments, **keywords)
            conversion = module.__dict__[CONVERSION]
        if conversion.version is None:
            if "x" in keywords:  # RMSNorm's name for it
                return stock.forward(module, keywords.pop("x"), **keywords)
            return stock.forward(module, *arguments, **keywords)
        # Tracers and exporters record module calls, so they get the original code.
        if private.recording():
            return original(layers.view_of(module) if conversion.inherits else module, *arguments, **keywords)
        skipped = interception.OF_NORMS if conversion.optional_as == "foreign norm" else interception.OF_BLOCKS
        if skipped.are_intercepted():
            if conversion.family is None:
                return original(module, *arguments, **keywords)
            return _run_version(conversion.version, module, False, arguments, keywords)  # its options must hold
        if LOW_MEMORY in module.__dict__ and not _is_compiling() and recomputation.would_gain():
            with recomputation.recomputing():
                return _run_block(conversion, module, arguments, keywords)
        return _run_block(conversion, module, arguments, keywords)

    # The compiler limits recompilations per code object, so each class gets its own.
    forward = lookalike(original, FunctionType(run.__code__.replace(), run.__globals__, closure=run.__closure__))
    return forward


def method_names(kind: Any, methods: Iterable[object]) -> tuple[MethodName, ...]:
    """Plain strings, which any loader of pickles allows."""
    methods = set(methods) - {kind.forward}
    return tuple(
        (base.__qualname__, name)
        for base in kind.__mro__
        for name, value in vars(base).items()
        if isinstance(value, FunctionType) and value in methods
    )


def _functions_in(*methods: object) -> list[FunctionType]:
    return [f for method in methods for f in wrappers.chain_of(method) if isinstance(f, FunctionType)]


@functools.lru_cache(maxsize=4096)
def _conversion(kind: Any, methods: tuple[object, ...], edition: object, fuses: bool, is_layer: bool) -> Conversion:
    original, family = kind.forward, layers.family_for(kind) if is_layer else None
    version = _version_of_forward(kind, family, is_layer)
    return Conversion(
        original=original,
        forward=_forward_in_place_of(original),
        version=version,
        methods={method: made for method in methods if (made := _rewritten_version(method))},
        fuses=fuses,
        is_layer=is_layer,
        family=family,
        inherits=family is not None and layers.calls_inherited_forward(kind),
        optional_as=_optional_as(kind, family, is_layer),
        editions=list(map(editions.Edition, _functions_in(original, *methods))),
    )


def _helpers(conversion: Conversion) -> dict[str, Any]:
    """What must be an attribute of the instance beside forward, and is bound to it."""
    family, helpers = conversion.family, {"__reduce_ex__": _reduce, private.REPLICATE: _replicate}
    if family is None and conversion.is_layer:
        return helpers | {private.CALL: _call}
    if family is calls.LAYER or family is calls.RMS:
        return helpers | {"add_norm": calls.add_norm}
    return helpers | (half.METHODS if family is not None and half.PRECISE in family.attributes else {})


def _attach(module: nn.Module, conversion: Conversion) -> None:
    state = module.__dict__
    if has_our_forward(module):
        del state["forward"]
    state[CONVERSION], state["__prepare_scriptable__"] = conversion, refuse_to_script
    state.update({name: MethodType(function, module) for name, function in _helpers(conversion).items()})
    if conversion.version is not None:
        state[REPLAYS] = Replays()
    forward = MethodType(conversion.forward, module)
    if "forward" not in state or _wraps_own_forward(module):
        state["forward"] = wrappers.around(state.get("forward"), forward)
    state.update(dict.fromkeys(_kept_forwards(module), forward))
    if conversion.family is not None:
        layers.add_attributes(module, conversion.family)
    if conversion.inherits:
        layers.view_of(module)


def install(module: nn.Module, names: Iterable[MethodName] = (), fuses: bool = True, is_layer: bool = False) -> None:
    """`names` are the methods that its forward calls and that take part in a fusion.

    normkit computes the norm of a module that `is_layer`. Any other only fuses what its forward calls.
    """
    kind: Any = type(module)
    named = itertools.product(kind.__mro__, names)
    methods = tuple([vars(base).get(name) for base, (owner, name) in named if base.__qualname__ == owner])
    edition = tuple([(function, editions.key_of(function)) for function in _functions_in(kind.forward, *methods)])
    conversion = _conversion(kind, methods, edition, fuses, is_layer)
    if conversion.version is not None or conversion.family is not None:
        _attach(module, conversion)


def _without_ours(module: nn.Module, state: dict[str, Any]) -> dict[str, Any]:
    conversion = conversion_of(module)
    assert conversion is not None
    ours = {
        CONVERSION,
        REPLAYS,
        "__prepare_scriptable__",
        *_helpers(conversion),
        *["forward"] * has_our_forward(module),
    }
    return {name: value for name, value in state.items() if name not in ours}


def has_our_forward(module: nn.Module) -> bool:
    return installed(module, if_current=False) is not None


def uninstall(module: nn.Module) -> None:
    """A wrapper around the forward stays."""
    module.__dict__.pop(LOW_MEMORY, None)
    module.__dict__.pop(RECOMPUTED, None)
    if conversion_of(module) is not None:
        for name in module.__dict__.keys() - _without_ours(module, module.__dict__).keys():
            del module.__dict__[name]


def _call(module: Any, /, *arguments: Value, **keywords: Value) -> Value:
    if "forward" not in module.__dict__:
        restore_forward(module)
    return getattr(type(module), private.CALL)(module, *arguments, **keywords)


def _replicate(module: Any) -> nn.Module:
    """`DataParallel` copies attributes as they are, which would leave them bound to the first device's module."""
    return _take_over(module, getattr(type(module), private.REPLICATE)(module))


def _take_over(module: nn.Module, copy: Any) -> nn.Module:
    """Binds to a copy what it has of the module's, unless the two share one `__dict__`."""
    if (conversion := conversion_of(module)) is not None and copy.__dict__ is not module.__dict__:
        if has_our_forward(module) and copy.__dict__.get("forward") is module.forward:
            del copy.__dict__["forward"]
        _attach(copy, conversion)
    return copy


def _reduce(module: Any, protocol: int) -> Any:
    """Copies and pickles leave all that is bound out, and install their own."""
    reduced: Any = object.__reduce_ex__(module, max(protocol, 2))
    _, arguments, state, *rest = reduced
    conversion = conversion_of(module)
    if conversion is None or not isinstance(state, dict):
        return reduced
    state = {name: value for name, value in _without_ours(module, state).items() if name not in layers.PASSING_STATE}
    names = method_names(type(module), conversion.methods)
    return reopen, (arguments, names, conversion.fuses, conversion.is_layer), state, *rest


def reopen(arguments: tuple[Any, ...], names: Iterable[MethodName], fuses: bool, is_layer: bool) -> nn.Module:
    """Pickled models name this function. A wrapper in the state that follows finds our forward by its name."""
    module: nn.Module = arguments[0].__new__(*arguments)
    install(module, names, fuses, is_layer)
    return module


patches.allow_in_weights_only_files(reopen)
