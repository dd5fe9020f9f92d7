"""Rewrites a method so that its calls, additions and lookups go through a `Scope`.

    out = self.bn(out)               out = scope.call(scope.attribute(self, "bn"), out)
    out += identity           ->     out = scope.add(out, identity, True)
    return F.relu(out)               return scope.call(scope.attribute(F, "relu"), out)

All control flow stays, so branches, flags and attributes mean what they did. A deferred norm may sit in
a local variable, and is handed on only at that variable's last use. The scope sees every value that a lookup
could run code of, and whatever is not a call, an addition or a lookup first runs all deferred norms.
"""

import ast
import copy
import itertools
from collections import Counter
from collections.abc import Iterable
from typing import Any

SCOPE = "_normkit_scope"
NESTED = (
    *(ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef),
    *(ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp),
)
_UNSUPPORTED = (ast.Yield, ast.YieldFrom, ast.Await, ast.Global, ast.Nonlocal, ast.NamedExpr, ast.Match)
_FRAME_READERS = {"locals", "vars", "dir", "eval", "exec", "currentframe", "_getframe"}
ITERATING_FUNCTIONS = {"enumerate": enumerate, "zip": zip, "range": range, "len": len, "reversed": reversed}
ITERATING_METHODS = {"children", "named_children", "values", "items"}


def _scope(method: str, *arguments: ast.expr, keywords: Iterable[ast.keyword] = ()) -> ast.Call:
    return ast.Call(ast.Attribute(ast.Name(SCOPE, ast.Load()), method, ast.Load()), list(arguments), list(keywords))


def _assign(name: str, value: ast.expr) -> ast.Assign:
    return ast.Assign([ast.Name(name, ast.Store())], value)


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


def _is_lookup(node: ast.expr) -> bool:
    """Whether it runs no code, unless a value in it is of a class that does."""
    match node:
        case ast.Constant() | ast.Name() | ast.Call(ast.Name("super"), [] | [ast.Name(), ast.Name()], []):
            return True
        case ast.Attribute(value) | ast.UnaryOp(ast.Not() | ast.USub(), value):
            return _is_lookup(value)
        case ast.Subscript(value, index):
            return _is_lookup(value) and _is_lookup(index)
        case ast.BoolOp(_, values) | ast.Tuple(values):
            return all(map(_is_lookup, values))
        case ast.Compare(left, _, others):
            return all(map(_is_lookup, (left, *others)))
        case ast.Call(ast.Name("getattr" | "hasattr"), [owner, ast.Constant(str()), *default], []):
            return all(map(_is_lookup, (owner, *default)))
    return False


class _Rewriter(ast.NodeTransformer):
    """`deferred` gives an expression that may be a deferred norm, and `real` one that never is.

    `visit` is for code that starts with nothing deferred, and leaves nothing deferred.
    """

    def __init__(self, function: ast.FunctionDef) -> None:
        nodes = list(ast.walk(function))[1:]
        stored = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        captured = set(_names(*(node for node in nodes if isinstance(node, NESTED))))
        self.first = [argument.arg for argument in function.args.posonlyargs + function.args.args][1:2]
        self.variables = (stored | set(self.first)) - captured
        self.last_uses: set[str] = set()  # in the statement at hand
        self.in_context = False
        self.temporaries = (f"_normkit_{number}" for number in itertools.count())

    def live_before(self, statements: list[ast.stmt], live: set[str]) -> set[str]:
        """The variables that may still be read, given those that may be after the statements."""
        for statement in reversed(statements):
            match statement:
                case ast.Assign([ast.Name(name)], value):
                    live = live - {name} | set(_names(value))
                case ast.Return():
                    live = set(_names(statement))
                case ast.If(test, body, orelse):
                    live = self.live_before(body, live) | self.live_before(orelse, live) | set(_names(test))
                case _ if self.skips_what_follows(statement):
                    live = set(self.variables)
                case _:
                    live = live | set(_names(statement))
        return live

    def skips_what_follows(self, statement: ast.AST) -> bool:
        if isinstance(statement, ast.For | ast.While):
            return any(map(self.skips_what_follows, statement.orelse))
        jumps = isinstance(statement, ast.Break | ast.Continue)
        return jumps or any(map(self.skips_what_follows, ast.iter_child_nodes(statement)))

    def step(self, node: ast.expr) -> ast.expr | None:
        """A call or an addition through the scope. None for anything else."""
        match node:
            case ast.BinOp(left, ast.Add(), right):
                step = _scope("add", self.deferred(left), self.deferred(right), ast.Constant(False))
            case ast.Call(ast.Attribute(owner, "relu" | "relu_" as method), [], []):
                step = _scope("method", self.deferred(owner), ast.Constant(method))
            case ast.Call(function, [first, *rest], keywords) if (
                _is_lookup(function) and not _is_lookup(node) and not isinstance(first, ast.Starred)
            ):
                named = [ast.keyword(k.arg, (self.real if k.arg else self.container)(k.value)) for k in keywords]
                step = _scope("call", self.real(function), self.deferred(first), *map(self.real, rest), keywords=named)
            case _:
                return None
        return ast.copy_location(step, node)

    def deferred(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.Name) and node.id in self.last_uses:
            return node
        if isinstance(node, ast.IfExp):
            return ast.IfExp(self.container(node.test), self.deferred(node.body), self.deferred(node.orelse))
        return self.step(node) or self.real(node)

    def real(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.Starred):
            return ast.Starred(self.container(node.value), ast.Load())
        if _is_lookup(node):
            return ast.copy_location(self.lookup(node), node)
        return ast.BoolOp(ast.Or(), [_scope("flush"), self.visit(node)])

    def container(self, node: ast.expr) -> ast.expr:
        """A value that is tested, unpacked or indexed."""
        plain = isinstance(node, ast.Constant | ast.Compare | ast.BoolOp | ast.UnaryOp) or not _is_lookup(node)
        return self.real(node) if plain else _scope("container", self.real(node))

    def scalar(self, node: ast.expr) -> ast.expr:
        return node if isinstance(node, ast.Constant) else _scope("scalar", self.real(node))

    def lookup(self, node: ast.expr) -> ast.expr:
        match node:
            case ast.Attribute(value, name):
                return _scope("attribute", self.real(value), ast.Constant(name))
            case ast.UnaryOp(operator, value):
                return ast.UnaryOp(operator, (self.container if isinstance(operator, ast.Not) else self.scalar)(value))
            case ast.Subscript(value, index):
                return ast.Subscript(self.container(value), self.scalar(index), ast.Load())
            case ast.BoolOp(operator, values):
                return ast.BoolOp(operator, list(map(self.container, values)))
            case ast.Tuple(values):
                return ast.Tuple(list(map(self.real, values)), ast.Load())
            case ast.Compare(ast.Name(), [ast.Is() | ast.IsNot()], [ast.Constant(None)]):
                return node
            case ast.Compare(left, operators, others):
                operand = self.real if all(isinstance(op, ast.Is | ast.IsNot) for op in operators) else self.scalar
                return ast.Compare(operand(left), operators, list(map(operand, others)))
            case ast.Call(ast.Name("super")):
                return node
            case ast.Call(function, arguments):
                return _scope("value", _scope("call", self.real(function), *map(self.real, arguments)))
        return self.visit(node)

    def iterated(self, node: ast.expr) -> ast.expr:
        match node:
            case ast.Call(ast.Name(name), arguments, []) if name in ITERATING_FUNCTIONS and not any(
                isinstance(argument, ast.Starred) for argument in arguments
            ):
                return ast.Call(self.iterated(node.func), list(map(self.iterated, arguments)), [])
            case ast.Call(ast.Attribute(_, name), [], []) if name in ITERATING_METHODS:
                return ast.Call(self.iterated(node.func), [], [])
        return _scope("iterated", self.visit(node))

    def guarded(self, statement: ast.stmt, *opening: ast.stmt) -> list[ast.stmt]:
        """Around a statement that may catch errors."""
        before = next(self.temporaries)
        end = ast.Expr(_scope("end_block", ast.Name(before, ast.Load())))
        return [_assign(before, _scope("start_block")), *opening, statement, end]

    def context(self, item: ast.withitem) -> ast.withitem:
        visited: ast.withitem = self.visit(copy.deepcopy(item))
        match item.context_expr:
            case ast.Call(function, arguments, keywords) if _is_lookup(function) and not item.optional_vars:
                made = _scope("context", self.real(function))
                return ast.withitem(ast.Call(made, list(map(self.visit, arguments)), list(map(self.visit, keywords))))
        return ast.withitem(_scope("context", visited.context_expr), visited.optional_vars)

    def visit(self, node: Any) -> Any:
        match node:
            case ast.Name(name, ast.Load()) if name in self.variables:
                return ast.copy_location(_scope("value", node), node)
            case ast.AugAssign(ast.Name(name)) if name in self.variables:
                settled = _assign(name, _scope("value", ast.Name(name, ast.Load())))
                return [ast.copy_location(settled, node), self.generic_visit(node)]
            case ast.Try() | ast.TryStar() | ast.With():
                return self.guarded(self.generic_visit(node), ast.Expr(_scope("context", ast.Constant(None))))  # type: ignore[arg-type]
        if isinstance(node, NESTED):
            return node
        step = self.step(node)
        return self.generic_visit(node) if step is None else _scope("settle", step)

    def block(self, statements: list[ast.stmt], live: set[str]) -> list[ast.stmt]:
        # Before any statement is rewritten, which changes it in place.
        after = [self.live_before(statements[place + 1 :], live) for place in range(len(statements))]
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
                return [ast.If(self.container(test), self.block(body, live), self.block(orelse, live))]
            case ast.For(target, items, body, []):
                live = self.variables if any(map(self.skips_what_follows, body)) else live | set(_names(node))
                return [self.loop(target, _scope("each", _scope("start_loop"), self.iterated(items)), body, live)]
            case ast.With(items, body):
                live = self.variables if self.skips_what_follows(node) else live | set(_names(node))
                items, outer, self.in_context = list(map(self.context, items)), self.in_context, True
                body, self.in_context = self.block(body, live), outer
                return self.guarded(ast.With(items, [*body, flush]))
            case ast.Pass() | ast.Expr(ast.Constant()):
                return [node]
        visited = self.visit(node)
        return [flush, *(visited if isinstance(visited, list) else [visited])]

    def loop(self, target: ast.expr, items: ast.expr, body: list[ast.stmt], live: set[str]) -> ast.For:
        if isinstance(target, ast.Name):
            return ast.For(target, items, self.block(body, live), [])
        item = next(self.temporaries)
        flat = isinstance(target, ast.Tuple) and all(isinstance(part, ast.Name) for part in target.elts)
        unpacked = _scope("container" if flat else "settle", ast.Name(item, ast.Load()))
        unpack = ast.Assign([self.visit(target)], unpacked)
        return ast.For(ast.Name(item, ast.Store()), items, [unpack, *self.block(body, live)], [])


def obstacle(function: ast.FunctionDef) -> str | None:
    """What in a function's code rules out rewriting it."""
    if not (function.args.posonlyargs or function.args.args):
        return "it does not name self"
    for node in ast.walk(function):
        name = node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""
        if isinstance(node, _UNSUPPORTED):
            return f"it uses {type(node).__name__}; move that into a function of its own"
        if name in _FRAME_READERS or (name.startswith("__") and not name.endswith("__")):
            return f"it uses {name}; move that into a function of its own"
    return None


def rewrite(original: ast.FunctionDef) -> ast.FunctionDef:
    """A function of the original's arguments, with a scope after self. Defaults are left to the caller."""
    function = copy.deepcopy(original)
    rewriter = _Rewriter(function)
    # An argument that a nested function sees cannot stay deferred.
    settled = [
        _assign(name, _scope("value", ast.Name(name, ast.Load()))) for name in set(rewriter.first) - rewriter.variables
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
