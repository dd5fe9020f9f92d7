"""Gives one module a forward that fuses, as an attribute of that instance. Its class is not touched."""

import functools
from collections.abc import Iterable
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from normkit._backends.cpu import tuning
from normkit.torch._compat import private
from normkit.torch._convert.handwritten import handwritten_version
from normkit.torch._convert.joining import JoiningScope
from normkit.torch._convert.scope import FUSING_VERSIONS, Scope, Version, run_in_turn
from normkit.torch._convert.source import rewritten

_ATTRIBUTES = ("forward", "__reduce_ex__", private.REPLICATE)


def is_installed(module: nn.Module) -> bool:
    return hasattr(module.__dict__.get("forward"), FUSING_VERSIONS)


def obstacle(module: nn.Module) -> str | None:
    """Why the module's forward cannot be replaced."""
    kind = type(module)
    if "forward" in module.__dict__ and not is_installed(module):
        return "its forward was replaced on the instance"
    if isinstance(module, torch.jit.ScriptModule) or kind.__reduce__ is not object.__reduce__:
        return "it is a generated module"
    version = handwritten_version(module) or rewritten(kind.forward)
    return f"its forward was left alone, because {version}" if isinstance(version, str) else None


def too_small_to_fuse(x: object) -> bool:
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        return False
    return type(x) is Tensor and x.is_cpu and x.numel() < tuning.FUSED_INFERENCE_FROM


def _recording() -> bool:
    """Tracers and exporters record module calls, so they get the original code."""
    if torch.compiler.is_compiling():
        return private.exporting()
    return private.module_calls_are_traced()


def _rewritten_version(function: object) -> Version | None:
    version = rewritten(function)
    if isinstance(version, str):
        return None
    if version.takes_deferred:
        return version.function
    return lambda self, scope, *arguments, **keywords: version.function(
        self, scope, *map(scope.value, arguments), **keywords
    )


@functools.lru_cache(maxsize=4096)
def _fused_forward(original: Any, version: Any, methods: tuple[Any, ...], fuses: bool) -> Any:
    only_fuses = version in (None, run_in_turn)  # the other versions stand in for a layer's own arithmetic
    versions: dict[object, Version | None] = {
        method: made for method in methods if (made := _rewritten_version(method))
    }
    version = versions[original] = version or _rewritten_version(original)

    def forward(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if _recording() or type(self).forward is not original:
            return type(self).forward(self, *arguments, **keywords)
        if only_fuses and arguments and not self.training and too_small_to_fuse(arguments[0]):
            return original(self, *arguments, **keywords)
        joins = fuses and torch.is_grad_enabled() and not torch.compiler.is_compiling()
        scope = (JoiningScope if joins else Scope)(self, fuses)
        return scope.settle(version(self, scope, *arguments, **keywords))

    # The compiler limits recompilations per code object, so each class gets its own.
    own = FunctionType(forward.__code__.replace(), forward.__globals__, closure=forward.__closure__)
    functools.update_wrapper(own, original)
    own.__dict__.update({FUSING_VERSIONS: versions, "fuses": fuses})
    return own


def _method_names(module: nn.Module, methods: Iterable[Any]) -> tuple[tuple[type, str], ...]:
    """Each method as the class that defines it and its name there, which can be pickled."""
    methods = set(methods) - {type(module).forward}
    return tuple(
        (kind, name)
        for kind in type(module).__mro__
        for name, value in vars(kind).items()
        if isinstance(value, FunctionType) and value in methods
    )


def install(module: nn.Module, methods: Iterable[Any] = (), fuses: bool = True) -> None:
    """`methods` are the functions, besides forward, that it calls and that take part in a fusion."""
    functions = tuple(vars(kind)[name] for kind, name in _method_names(module, methods))
    forward = _fused_forward(type(module).forward, handwritten_version(module), functions, fuses)
    replacements: tuple[Any, ...] = (forward, _reduce, _replicate)
    for name, function in zip(_ATTRIBUTES, replacements, strict=True):
        module.__dict__[name] = MethodType(function, module)


def uninstall(module: nn.Module) -> None:
    if is_installed(module):
        for name in _ATTRIBUTES:
            module.__dict__.pop(name, None)


def _replicate(module: Any) -> nn.Module:
    """`DataParallel` copies attributes as they are, which would leave forward bound to the first device's module."""
    replica: nn.Module = getattr(type(module), private.REPLICATE)(module)
    if is_installed(module):
        install(replica, getattr(module.forward, FUSING_VERSIONS), module.forward.fuses)
    return replica


def _reduce(module: Any, protocol: int) -> Any:
    """Copies and pickles leave the bound methods out, and install their own."""
    kind: Any = type(module)
    make, arguments, state, *rest = kind.__reduce_ex__(module, max(protocol, 2))
    if not (is_installed(module) and isinstance(state, dict)):
        return make, arguments, state, *rest
    state = {name: value for name, value in state.items() if name not in _ATTRIBUTES}
    methods = _method_names(module, getattr(module.forward, FUSING_VERSIONS))
    return restore, (make, arguments, methods, module.forward.fuses), state, *rest


def restore(make: Any, arguments: tuple[Any, ...], methods: Iterable[tuple[type, str]], fuses: bool) -> nn.Module:
    """Pickled models name this function."""
    module: nn.Module = make(*arguments)
    if obstacle(module) is None:
        install(module, [vars(kind).get(name) for kind, name in methods], fuses)
    return module
