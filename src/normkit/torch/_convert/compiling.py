"""The scope that `torch.compile` traces.

A scope asks each value for its type. The compiler knows none for a tensor's method, among others, and would end the
graph there. So the model's code gets such a method inside an object.
"""

import inspect
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, ModuleType, WrapperDescriptorType

from torch import Tensor, nn

from normkit.torch._compat import private
from normkit.torch._convert import known
from normkit.torch._convert.conversion import Value
from normkit.torch._convert.scope import Scope

_KNOWN_NAMES = frozenset((*known.FUNCTION_NAMES, "getattr", "hasattr"))


@private.constant_when_compiled
def _is_opaque_method(kind: type, name: str) -> bool:
    entry = inspect.getattr_static(kind, name, None)
    is_built_in = isinstance(entry, MethodDescriptorType | WrapperDescriptorType)
    return is_built_in or (isinstance(entry, FunctionType) and issubclass(kind, Tensor))


class _Opaque:
    def __init__(self, method: Value) -> None:
        self.method = method

    def __call__(self, /, *arguments: Value, **keywords: Value) -> Value:
        return self.method(*arguments, **keywords)


class CompiledScope(Scope):
    def __init__(self, owner: nn.Module, defers: bool) -> None:
        super().__init__(owner, defers, eager=False)

    def callee(self, method: Value) -> Value:
        return _Opaque(method)

    def attribute(self, owner: Value, name: str) -> Value:
        if isinstance(owner, ModuleType):  # the compiler mistakes the type of one such as `torch.ops`
            return getattr(owner, name)
        found = super().attribute(owner, name)
        if isinstance(owner, nn.Module | type):
            return found
        return self.callee(found) if _is_opaque_method(type(self.value(owner)), name) else found

    def call(self, function: Value, x: Value, /, *arguments: Value, **keywords: Value) -> Value:
        if function is getattr and len(arguments) == 1:
            return self.attribute(x, arguments[0])
        if isinstance(function, (FunctionType, BuiltinFunctionType)) and function.__name__ not in _KNOWN_NAMES:
            function = _Opaque(function)  # PyTorch 2.11 cannot look every function up in a table
        return super().call(function, x, *arguments, **keywords)
