"""What a class's forward can name outside its module: globals, class attributes, closures, and their attributes."""

import operator
from collections.abc import Mapping
from types import CellType, FunctionType, MethodType
from typing import Any

from normkit.torch._compat import language
from normkit.torch._convert.guards import Guards

_DEEPEST_CALL = 3


class Reach:
    """Found without running anything. The guards hold for as long as none of it changes."""

    def __init__(self, kind: Any) -> None:
        self.names: set[str] = set()
        self.strings: set[str] = set()  # which may be names too, as for `getattr`
        self.guards, self.seen = Guards(), set[tuple[int, frozenset[str], int]]()
        self.classes = [vars(base) for base in kind.__mro__[:-2]]  # all but `nn.Module` and `object`
        for entries in self.classes:
            self.guards.add(len, entries)
        self.visit(kind.forward, frozenset(), _DEEPEST_CALL)

    def visit(self, value: Any, names: frozenset[str], depth: int) -> None:
        """`names` are those of the code that found the value."""
        if depth < 0 or (id(value), names, depth) in self.seen:
            return
        self.seen.add((id(value), names, depth))
        if type(value) is FunctionType:
            self.visit_function(value, depth)
        elif type(value) in (MethodType, staticmethod, classmethod, property):
            self.visit(value.fget if type(value) is property else value.__func__, names, depth)
        elif type(value).__dictoffset__:
            self.look_up(vars(value), names, depth)

    def visit_function(self, function: FunctionType, depth: int) -> None:
        self.names.add(function.__name__)
        if depth == 0 or language.home_of(function) == "torch.nn.functional":
            return
        codes = list(language.codes_in(function.__code__))
        names = {name for code in codes for name in code.co_names}
        strings = {value for code in codes for value in code.co_consts if type(value) is str}
        self.names |= names
        self.strings |= strings
        self.guards.on_code(function)
        wanted = frozenset(names | strings)
        for entries in (function.__globals__, *self.classes):
            self.look_up(entries, wanted, depth - 1)
        for cell in function.__closure__ or ():
            if cell != CellType():
                self.guards.add(getattr, cell, "cell_contents")
                self.visit(cell.cell_contents, wanted, depth)  # a decorator is no deeper than what it wraps

    def look_up(self, entries: Mapping[str, object], names: frozenset[str], depth: int) -> None:
        for name in names & entries.keys():
            value = language.imported(entries[name])
            self.guards.add(operator.getitem, entries, name)
            self.visit(value, names, depth)
