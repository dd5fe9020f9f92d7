"""What a block's code and its scope have read, as tests that take a few calls in all."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn

from normkit.torch._compat import private
from normkit.torch._convert import inert, known
from normkit.torch._modules.calls import CONVERSION, family_of


def is_constant(value: object) -> bool:
    return all(map(is_constant, value)) if type(value) is tuple else inert.is_scalar(value)


def _identities(tensors: dict[str, object]) -> tuple[int, ...]:
    """A guard must not keep them alive."""
    return tuple(map(id, tensors.values()))


def _copied(answer: Any) -> object:
    if type(answer) is tuple:
        return tuple(map(_copied, answer))
    if issubclass(type(answer), dict):
        return dict(dict.items(answer))  # a subclass may build its values on demand
    return list(answer) if type(answer) is list else answer


@functools.lru_cache(maxsize=1024)
def _getter(names: tuple[str, ...]) -> Callable[[dict[str, object]], object]:
    return operator.itemgetter(*names)


class Guards:
    """Each is a function with arguments, and what it must give."""

    def __init__(self) -> None:
        self.seen: set[tuple[object, ...]] = set()
        self.tables: dict[Callable[..., object], tuple[list[list[object]], list[object]]] = {}
        self.class_entries: dict[type, Mapping[str, object]] = {}
        for hooks in private.hooks_of_every_module():
            self.add(len, hooks)

    def add(self, function: Callable[..., object], *arguments: object) -> None:
        key = (function, *map(id, arguments))
        if key not in self.seen:
            self.seen.add(key)
            columns, answers = self.tables.setdefault(function, ([[] for _ in arguments], []))
            for column, argument in zip(columns, arguments, strict=True):
                column.append(argument)
            answers.append(_copied(function(*arguments)))

    def hold(self) -> bool:
        try:
            for function, (columns, answers) in self.tables.items():
                if [*map(function, *columns)] != answers:
                    return False
        except Exception:  # an attribute is gone, or has become what cannot be compared
            return False
        return True

    def modules(self) -> list[object]:
        """Those that are guarded, and so kept alive."""
        return self.tables[type][0][0]

    def on_entries(self, module: nn.Module, names: Sequence[str]) -> None:
        state = module.__dict__
        present = tuple([name for name in names if name in state])
        if present:
            self.add(operator.call, _getter(present), state)
        for name in set(names) - state.keys():
            self.add(dict.get, state, name)

    def on_call(self, module: nn.Module) -> None:
        """All that decides which code a call of it runs."""
        kind: Any = type(module)
        self.add(type, module)
        self.on_entries(module, ("forward", *private.STATE_OF_A_CALL))
        for name in ("__call__", private.CALL, "forward"):
            if hasattr(kind, name):
                self.add(getattr, kind, name)
        self.on_code(kind.forward)

    def on_code(self, value: object) -> None:
        """A patch, or a notebook's reloading, changes a function in place."""
        function = value.__func__ if type(value) is MethodType else value
        if type(function) is FunctionType:
            for name in ("__code__", "__defaults__", "__kwdefaults__"):
                if getattr(function, name):  # a call that needed no default needs none later
                    self.add(getattr, function, name)

    def on_settings(self, module: nn.Module) -> bool:
        """False where one that a scope reads could change unseen, as a tensor or a class's attribute can."""
        family, state = family_of(module), module.__dict__.items()
        settings = [name for name, value in state if is_constant(value) or type(value) is list or callable(value)]
        ours = () if family is None else (CONVERSION, "_renorm", *family.attributes)
        self.on_entries(module, [*(name for name in settings if not name.startswith("_") and name not in ours), *ours])
        if family is not None:  # an entry in either may come to hide a tensor or a setting
            self.add(len, module.__dict__)
            self.on_class(type(module))
        for tensors in private.tensor_tables(module):
            for name in [name for name, tensor in tensors.items() if tensor is None]:
                self.add(getattr, module, name)
        return known.SETTINGS.intersection(dir(module)).issubset(settings)

    def on_class(self, kind: type) -> None:
        self.add(len, self.class_entries.setdefault(kind, vars(kind)))

    def on_tensors(self, module: nn.Module) -> None:
        for tensors in private.tensor_tables(module):
            self.add(_identities, tensors)

    def on_globals(self, function: FunctionType) -> None:
        for name in function.__globals__.keys() & function.__code__.co_names:
            self.add(dict.get, function.__globals__, name)
            self.on_code(function.__globals__[name])

    def on_attribute(self, owner: object, name: str, value: object) -> bool:
        """False where it cannot be guarded."""
        kind, is_code = type(owner), isinstance(value, nn.Module | MethodType | FunctionType | BuiltinFunctionType)
        if not (is_code or is_constant(value) or type(value) is ModuleType):
            return False
        if not (kind is ModuleType or isinstance(owner, nn.Module)) or not inert.is_stored(owner, name):
            return False
        if isinstance(owner, nn.Module) and owner.__dict__.get(private.CHILDREN, {}).get(name, owner) is value:
            # One test for all its children, each of whose lookups would take as long.
            self.add(type, owner)
            self.on_class(kind)
            self.on_entries(owner, [private.CHILDREN])
            self.add(len, owner.__dict__)
        else:
            self.add(getattr if hasattr(owner, name) else hasattr, owner, name)  # the value may be a default
            self.on_code(value)
        return True
