"""Rewrites a method so that its calls and additions go through a `Scope`.

    out = self.bn(out)               out = scope.call(self.bn, out)
    out += identity           ->     out = scope.add(out, identity, True)
    return self.relu(out)            return scope.call(self.relu, out)

All control flow stays, so branches, flags and attributes mean what they did. A deferred norm may sit in
a local variable, and is handed on only at that variable's last use. Whatever is not a call, an
addition or a lookup first runs all deferred norms.
"""

import ast
import copy
from collections import Counter
from collections.abc import Iterable
from typing import Any

SCOPE = "_normkit_scope"
NESTED = (ast.FunctionDef, ast.Lambda, ast.ClassDef, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_UNSUPPORTED = (ast.Yield, ast.YieldFrom, ast.Await, ast.Global, ast.Nonlocal, ast.NamedExpr, ast.Match)
_FRAME_READERS = {"locals", "vars", "eval", "exec", "currentframe", "_getframe"}
_UPDATED_BY_NORMS = {"running_mean", "running_var", "num_batches_tracked"}
ITERATING_FUNCTIONS = {"enumerate": enumerate, "zip": zip, "range": range, "len": len, "reversed": reversed}
ITERATING_METHODS = {"children", "named_children", "values", "items"}


def _scope(method: str, *arguments: ast.expr, keywords: Iterable[ast.keyword] = ()) -> ast.Call:
    return ast.Call(ast.Attribute(ast.Name(SCOPE, ast.Load()), method, ast.Load()), list(arguments), list(keywords))


def _names(*nodes: ast.AST) -> list[str]:
    return [part.id for node in nodes for part in ast.walk(node) if isinstance(part, ast.Name)]


def _reads(node: ast.AST) -> Counter[str]:
    """The most times that one evaluation can mention each name."""
    if isinstance(node, ast.IfExp):
        return _reads(node.test) + (_reads(node.body) | _reads(node.orelse))
    return Counter([node.id]) if isinstance(node, ast.Name) else sum(map(_reads, ast.iter_child_nodes(node)), Counter())


def _assigned(statement: ast.stmt) -> str | None:
    match statement:
        case ast.Assign([ast.Name(name)]) | ast.AugAssign(ast.Name(name), ast.Add()):
            return name
    return None


def is_lookup(node: ast.expr) -> bool:
    """Whether evaluating it changes nothing, and sees nothing that a deferred norm will change."""
    match node:
        case ast.Constant() | ast.Name() | ast.Call(ast.Name("super"), _, []):
            return True
        case ast.Attribute(value, name):
            return name not in _UPDATED_BY_NORMS and is_lookup(value)
        case ast.UnaryOp(ast.Not() | ast.USub(), value):
            return is_lookup(value)
        case ast.Subscript(value, index):
            return is_lookup(value) and is_lookup(index)
        case ast.BoolOp(_, values) | ast.Tuple(values):
            return all(map(is_lookup, values))
        case ast.Compare(left, _, others):
            return all(map(is_lookup, (left, *others)))
        case ast.Call(ast.Name("getattr" | "hasattr"), [owner, ast.Constant(name), *default], []):
            return name not in _UPDATED_BY_NORMS and all(map(is_lookup, (owner, *default)))
    return False


def _is_plain_iteration(node: ast.expr) -> bool:
    match node:
        case ast.Call(ast.Name(name), arguments, []) if name in ITERATING_FUNCTIONS:
            return all(map(_is_plain_iteration, arguments))
        case ast.Call(ast.Attribute(owner, name), [], []) if name in ITERATING_METHODS:
            return is_lookup(owner)
    return is_lookup(node)


def _live_before(statements: list[ast.stmt], live: set[str]) -> set[str]:
    """The variables that may still be read, given those that may be after the statements."""
    for statement in reversed(statements):
        match statement:
            case ast.Assign([ast.Name(name)], value):
                live = live - {name} | set(_names(value))
            case ast.Return():
                live = set(_names(statement))
            case ast.If(test, body, orelse):
                live = _live_before(body, live) | _live_before(orelse, live) | set(_names(test))
            case _:
                live = live | set(_names(statement))
    return live


class _Rewriter(ast.NodeTransformer):
    """`deferred` gives an expression that may be a deferred norm. `visit` gives code that sees only real values."""

    def __init__(self, function: ast.FunctionDef) -> None:
        nodes = list(ast.walk(function))[1:]
        stored = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        captured = set(_names(*(node for node in nodes if isinstance(node, NESTED))))
        self.first = [argument.arg for argument in function.args.posonlyargs + function.args.args][1:2]
        self.variables = (stored | set(self.first)) - captured
        self.last_uses: set[str] = set()  # in the statement at hand
        self.in_context = False

    def step(self, node: ast.expr) -> ast.expr | None:
        """A call or an addition through the scope. None for anything else."""
        match node:
            case ast.BinOp(left, ast.Add(), right):
                step = _scope("add", self.deferred(left), self.deferred(right), ast.Constant(False))
            case ast.Call(ast.Attribute(owner, "relu" | "relu_" as method), [], []):
                step = _scope("method", self.deferred(owner), ast.Constant(method))
            case ast.Call(function, [first, *rest], keywords) if (
                is_lookup(function) and not is_lookup(node) and not isinstance(first, ast.Starred)
            ):
                named = [ast.keyword(keyword.arg, self.real(keyword.value)) for keyword in keywords]
                step = _scope("call", self.visit(function), self.deferred(first), *map(self.real, rest), keywords=named)
            case _:
                return None
        return ast.copy_location(step, node)

    def deferred(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.Name) and node.id in self.last_uses:
            return node
        if isinstance(node, ast.IfExp):
            return ast.IfExp(self.real(node.test), self.deferred(node.body), self.deferred(node.orelse))
        return self.step(node) or self.real(node)

    def real(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.Starred):
            return ast.Starred(self.real(node.value), ast.Load())
        return self.visit(node) if is_lookup(node) else ast.BoolOp(ast.Or(), [_scope("flush"), self.visit(node)])

    def visit(self, node: Any) -> Any:
        match node:
            case ast.Compare(ast.Name(), [ast.Is() | ast.IsNot()], [ast.Constant(None)]):
                return node
            case ast.Name(name, ast.Load()) if name in self.variables:
                return ast.copy_location(_scope("value", node), node)
            case ast.AugAssign(ast.Name(name)) if name in self.variables:
                settled = ast.Assign([ast.Name(name, ast.Store())], _scope("value", ast.Name(name, ast.Load())))
                return [ast.copy_location(settled, node), self.generic_visit(node)]
        if isinstance(node, NESTED):
            return node
        step = self.step(node)
        return self.generic_visit(node) if step is None else _scope("settle", step)

    def block(self, statements: list[ast.stmt], live: set[str]) -> list[ast.stmt]:
        # Before any statement is rewritten, which changes it in place.
        after = [_live_before(statements[place + 1 :], live) for place in range(len(statements))]
        return [
            ast.copy_location(new, old)
            for old, later in zip(statements, after, strict=True)
            for new in self.statement(old, later)
        ]

    def statement(self, node: ast.stmt, live: set[str]) -> list[ast.stmt]:
        name, flush = _assigned(node), ast.Expr(_scope("flush"))
        self.last_uses = set()
        if isinstance(node, ast.Assign | ast.AugAssign | ast.Return):
            reads = _reads(node.value if isinstance(node, ast.Assign) and name else node)
            later = set() if isinstance(node, ast.Return) else live - {name}
            self.last_uses = {read for read in self.variables - later if reads[read] == 1}
        match node:
            case ast.Assign(targets, value) if name in self.variables:
                return [ast.Assign(targets, self.deferred(value))]
            case ast.AugAssign(ast.Name(name) as target, ast.Add(), value) if name in self.variables:
                left = self.deferred(ast.copy_location(ast.Name(name, ast.Load()), target))
                return [ast.Assign([target], _scope("add", left, self.deferred(value), ast.Constant(True)))]
            case ast.Return(value) if value is not None:
                return [ast.Return(_scope("settle", self.deferred(value)) if self.in_context else self.deferred(value))]
            case ast.If(test, body, orelse):
                return [ast.If(self.real(test), self.block(body, live), self.block(orelse, live))]
            case ast.For(target, items, body, []) if all(
                isinstance(part, ast.Name | ast.Tuple | ast.Store) for part in ast.walk(target)
            ):
                each_turn = [] if _is_plain_iteration(items) else [ast.Expr(_scope("flush"))]
                live = live | set(_names(node))
                return [flush, ast.For(target, self.visit(items), self.block(body, live) + each_turn, [])]
            case ast.With(items, body):
                items, live = [self.visit(item) for item in items], live | set(_names(node))
                outer, self.in_context = self.in_context, True
                body, self.in_context = self.block(body, live), outer
                return [flush, ast.With(items, [*body, ast.Expr(_scope("flush"))])]
            case ast.Pass() | ast.Expr(ast.Constant()):
                return [node]
        visited = self.visit(node)
        return [flush, *(visited if isinstance(visited, list) else [visited])]


def obstacle(function: ast.FunctionDef) -> str | None:
    """What in a function's code rules out rewriting it."""
    if not (function.args.posonlyargs or function.args.args):
        return "it does not name self"
    for node in ast.walk(function):
        name = node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""
        if isinstance(node, _UNSUPPORTED):
            return f"it uses {type(node).__name__}"
        if name in _FRAME_READERS or (name.startswith("__") and not name.endswith("__")):
            return f"it uses {name}"
    return None


def rewrite(original: ast.FunctionDef) -> ast.FunctionDef:
    """A function of the original's arguments, with a scope after self. Defaults are left to the caller."""
    function = copy.deepcopy(original)
    rewriter = _Rewriter(function)
    # An argument that a nested function sees cannot stay deferred.
    settled = [
        ast.Assign([ast.Name(name, ast.Store())], _scope("value", ast.Name(name, ast.Load())))
        for name in set(rewriter.first) - rewriter.variables
    ]
    function.body = [*settled, *rewriter.block(function.body, set())]
    function.decorator_list, function.returns = [], None
    arguments = function.args
    arguments.defaults, arguments.kw_defaults = [], [None] * len(arguments.kwonlyargs)
    for argument in ast.walk(arguments):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    (arguments.posonlyargs or arguments.args).insert(1, ast.arg(SCOPE))
    return ast.fix_missing_locations(function)
