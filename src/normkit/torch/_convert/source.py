"""From a method to its fusing version, by way of its source."""

import __future__

import ast
import dis
import functools
import inspect
import warnings
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from normkit.torch._convert import editions
from normkit.torch._convert.conversion import Version
from normkit.torch._convert.rewrite import obstacle, rewrite


class Rewritten(NamedTuple):
    function: Any  # (self, scope, *arguments)
    tree: ast.FunctionDef
    takes_deferred: bool  # False where the first argument goes into *args


def _compile(tree: ast.FunctionDef, like: CodeType) -> CodeType:
    """Inside a function that defines the original's free variables, so that they stay free."""
    module: Any = ast.parse(f"def outer({', '.join(like.co_freevars)}): pass")
    module.body[0].body = [tree]
    code = compile(module, like.co_filename, "exec", flags=like.co_flags & _FUTURE_FLAGS, dont_inherit=True)
    for name in ("outer", tree.name):
        code = next(inner for inner in code.co_consts if isinstance(inner, CodeType) and inner.co_name == name)
    return code


_FUTURE_FLAGS = __future__.annotations.compiler_flag
# Which of these a call compiles to depends on the imports around the function.
_CALL_PLUMBING = {"PUSH_NULL", "EXTENDED_ARG", "NOP"}


def _meaning(code: CodeType) -> list[Any]:
    steps = [step for step in dis.get_instructions(code) if step.opname not in _CALL_PLUMBING]
    places = [step.offset for step in steps]

    def operand(step: dis.Instruction) -> Any:
        if step.opcode in dis.hasjrel:
            return sum(place < step.argval for place in places)
        return _meaning(step.argval) if isinstance(step.argval, CodeType) else step.argval

    return [(step.opname.replace("LOAD_METHOD", "LOAD_ATTR"), operand(step)) for step in steps]


def _parse(code: CodeType) -> ast.stmt:
    lines, first = inspect.getsourcelines(code)
    indented = lines[0][0].isspace()
    module: Any = ast.parse("if True:\n" * indented + "".join(lines))
    ast.increment_lineno(module, first - 1 - indented)
    tree: ast.stmt = module.body[0].body[0] if indented else module.body[0]
    return tree


def rewritten(function: Any, is_method: bool = True) -> Rewritten | str:
    """The version, or why there is none."""
    if not isinstance(function, FunctionType) or hasattr(function, "__wrapped__"):
        return "it is not plain Python, or has a decorator that hides what it wraps"
    return _rewritten(function, is_method, editions.key_of(function))


@functools.lru_cache(maxsize=4096)
def _rewritten(function: FunctionType, is_method: bool, edition: object) -> Rewritten | str:
    # Python gave these when it first compiled the file.
    with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
        return _from_source(function, is_method)


def _from_source(function: FunctionType, is_method: bool) -> Rewritten | str:
    code = function.__code__
    try:
        tree = _parse(code)
    except (OSError, SyntaxError):
        return "its source cannot be read"
    if not isinstance(tree, ast.FunctionDef):
        return "it is not a plain def"
    tree.type_params = []  # those that the body reads are among its free variables
    if reason := obstacle(tree):
        return reason
    if _meaning(_compile(tree, code)) != _meaning(code):
        return "its source differs from the running code"
    tree = rewrite(tree, is_method)
    new = _compile(tree, code)
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    closure = tuple(cells[name] for name in new.co_freevars)
    version = FunctionType(new, function.__globals__, function.__name__, function.__defaults__, closure)
    version.__kwdefaults__ = function.__kwdefaults__
    return Rewritten(version, tree, code.co_argcount > is_method)


def version_of_function(function: Any, is_method: bool = False) -> Version | None:
    """For a helper of the model's own, such as DiT's `modulate`."""
    if not isinstance(function, FunctionType) or str(function.__module__).startswith(("torch.", "normkit.")):
        return None
    version = rewritten(function, is_method)
    return version.function if isinstance(version, Rewritten) and version.takes_deferred else None
