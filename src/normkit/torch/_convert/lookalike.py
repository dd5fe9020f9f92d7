"""A function that takes any arguments, and reads as another does to programs that inspect it.

Many choose what to pass by a forward's `__code__.co_varnames`. Its real parameters would not do, as they refuse the
arguments of a class that is patched later, and hide from decorators which ones came as keywords.
"""

import functools
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

from normkit.torch._compat import language

type Run = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]  # (self, arguments, keywords)


class _Absent:
    """The default of every parameter."""


# The last statement is never reached. It gives the function variables to name.
_TEMPLATE = """def make(run, absent):
    def made(self, {defaults}/, *more, **named): return run(self, ({given}*more,)[:{count}], named); {unused}None
    return made
"""


@functools.cache
def _maker(parameters: int, variables: int) -> Callable[[Run, type], FunctionType]:
    """Both counts include self."""
    given = [f"given{place}" for place in range(parameters - 1)]
    source = _TEMPLATE.format(
        defaults="".join(f"{name}=absent, " for name in given),
        given="".join(f"{name}, " for name in given),
        count=" ".join(f"{place} if {name} is absent else" for place, name in enumerate(given)) + " None",
        unused="".join(f"unused{place} = " for place in range(variables - parameters - 2)),
    )
    namespace: dict[str, Any] = {}
    exec(source, namespace)
    return namespace["make"]


def lookalike(original: Any, run: Run) -> FunctionType:
    """Of a method. It has no `__wrapped__`, or libraries that take their own wrappers off would take this off too."""
    code: CodeType = getattr(original, "__code__", run.__code__)
    parameters = max(code.co_argcount, 1)
    names = (*("self",)[code.co_argcount :], *code.co_varnames)
    names += ("_arguments", "_keywords")[: max(parameters + 2 - len(names), 0)]
    made = _maker(parameters, len(names))(run, _Absent)
    place = {name: getattr(code, name) for name in ("co_name", "co_qualname", "co_filename", "co_firstlineno")}
    own = made.__code__.replace(co_varnames=names, **place)
    function = FunctionType(own, getattr(original, "__globals__", {}), None, made.__defaults__, made.__closure__)
    functools.update_wrapper(function, original).__dict__.pop("__wrapped__")
    function.__dict__["__signature__"] = language.signature_of(original)
    return function
