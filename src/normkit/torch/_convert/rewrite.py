"""Rewrites a method so that its calls, sums, products and lookups go through a `Scope`.

    out = self.bn(out)               out = scope.call(scope.attribute(self, "bn"), out)
    out += identity           ->     out = scope.add(out, identity, True)
    return F.relu(out)               return scope.call(scope.attribute(F, "relu"), out)

All control flow stays, so branches, flags and attributes mean what they did. A deferred norm may sit in
a local variable, and is handed on only at that variable's last use. The scope sees every value that a lookup
could run code of, and whatever is none of these first runs all deferred norms.
"""

import ast
import copy
import itertools
from collections.abc import Iterable
from typing import Any

from normkit.torch._convert import liveness
from normkit.torch._convert.liveness import Future, names_in

SCOPE = "_normkit_scope"
NESTED = (
    *(ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef),
    *(ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp),
)
_UNSUPPORTED: dict[type, str] = {
    ast.Yield: "yield",
    ast.YieldFrom: "yield from",
    ast.Await: "await",
    ast.Global: "global",
    ast.Nonlocal: "nonlocal",
    ast.Match: "match",
}
_FRAME_READERS = {"locals", "vars", "dir", "eval", "exec", "currentframe", "_getframe"}
ITERATING_FUNCTIONS = {"enumerate": enumerate, "zip": zip, "range": range, "len": len, "reversed": reversed}
RELU = ("relu", "relu_")  # as methods
ITERATING_METHODS = {"children", "named_children", "values", "items"}


def _scope(method: str, *arguments: ast.expr, keywords: Iterable[ast.keyword] = ()) -> ast.Call:
    return ast.Call(ast.Attribute(ast.Name(SCOPE, ast.Load()), method, ast.Load()), list(arguments), list(keywords))


def _assign(name: str, value: ast.expr) -> ast.Assign:
    return ast.Assign([ast.Name(name, ast.Store())], value)


def _assigned(statement: ast.stmt) -> str | None:
    match statement:
        case ast.Assign([ast.Name(name)]) | ast.AugAssign(ast.Name(name), ast.Add()):
            return name
    return None


def _stays_as_written(node: ast.expr) -> bool:
    """The compiler can follow these lookups in no other form."""
    match node:
        case ast.Attribute(ast.Call(ast.Name("super"))) | ast.Attribute(_, "apply"):
            return True
    return False


def _only_names(target: ast.expr) -> bool:
    return isinstance(target, ast.Tuple) and all(isinstance(part, ast.Name) for part in target.elts)


class _Rewriter(ast.NodeTransformer):
    """`deferred` gives an expression that may be a deferred step, and `real` one that never is.

    `visit` is for code that starts with nothing deferred, and leaves nothing deferred.
    """

    def __init__(self, function: ast.FunctionDef) -> None:
        nodes = list(ast.walk(function))[1:]
        stored = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        captured = names_in(*(node for node in nodes if isinstance(node, NESTED)))
        # `liveness` follows statements, so it would miss an assignment inside an expression.
        captured |= names_in(*(node.target for node in nodes if isinstance(node, ast.NamedExpr)))
        self.first = [argument.arg for argument in function.args.posonlyargs + function.args.args][1:2]
        self.variables = (stored | set(self.first)) - captured
        self.last_uses: set[str] = set()  # in the statement at hand
        self.in_context = False
        self.temporaries = (f"_normkit_{number}" for number in itertools.count())

    def is_variable(self, node: ast.expr) -> bool:
        return isinstance(node, ast.Name) and node.id in self.variables

    def step(self, node: ast.expr) -> ast.expr | None:
        """A call, a sum or a product through the scope. None for anything else."""
        match node:
            case ast.BinOp(left, ast.Add(), right):
                step = _scope("add", self.deferred(left), self.deferred(right), ast.Constant(False))
            case ast.BinOp(left, ast.Mult(), right):
                step = _scope("multiply", self.deferred(left), self.deferred(right))
            case ast.Call(ast.Attribute(owner, method), [], []) if method in RELU or self.is_variable(owner):
                step = _scope("method", self.deferred(owner), ast.Constant(method))
            case ast.Call(ast.Name("super")):
                return None
            case ast.Call(function, [first, *rest], keywords) if not isinstance(first, ast.Starred):
                named = [ast.keyword(k.arg, (self.real if k.arg else self.container)(k.value)) for k in keywords]
                callee = _scope("callee", self.real(function)) if _stays_as_written(function) else self.real(function)
                step = _scope("call", callee, self.deferred(first), *map(self.real, rest), keywords=named)
            case _:
                return None
        return ast.copy_location(step, node)

    def deferred(self, node: ast.expr) -> ast.expr:
        match node:
            case ast.Name(name) if name in self.variables:
                return node if name in self.last_uses else ast.copy_location(_scope("shared", node), node)
            case ast.IfExp(test, body, orelse):
                return ast.IfExp(self.container(test), self.deferred(body), self.deferred(orelse))
        return self.step(node) or self.real(node)

    def real(self, node: ast.expr) -> ast.expr:
        step = self.step(node)
        made = self.lookup(node) if step is None else _scope("value", step)
        return ast.copy_location(made or ast.BoolOp(ast.Or(), [_scope("unknown"), self.visit(node)]), node)

    def container(self, node: ast.expr) -> ast.expr:
        """A value that is tested or unpacked."""
        match node:
            case ast.Constant() | ast.BoolOp() | ast.UnaryOp(ast.Not()) | ast.Compare(_, [ast.Is() | ast.IsNot()]):
                return self.real(node)
        return _scope("container", self.real(node))

    def scalar(self, node: ast.expr) -> ast.expr:
        return node if isinstance(node, ast.Constant) else _scope("scalar", self.real(node))

    def lookup(self, node: ast.expr) -> ast.expr | None:
        """What runs no code, unless a value in it is of a class that does. None for anything else."""
        match node:
            case ast.Constant() | ast.Name():
                return self.visit(node)
            case ast.Attribute() if _stays_as_written(node):
                return None
            case ast.Compare(ast.Name(), [ast.Is() | ast.IsNot()], [ast.Constant(None)]):
                return node
            case ast.Starred(value):
                return ast.Starred(self.container(value), ast.Load())
            case ast.Attribute(value, name):
                return _scope(
                    "attribute", value if isinstance(value, ast.Name) else self.real(value), ast.Constant(name)
                )
            case ast.UnaryOp(ast.Not() | ast.USub() as operator, value):
                return ast.UnaryOp(operator, (self.container if isinstance(operator, ast.Not) else self.scalar)(value))
            case ast.Subscript(value, index):
                return _scope("item", self.real(value), self.real(index))
            case ast.Slice(lower, upper, step):
                return _scope("slice", *(self.real(bound or ast.Constant(None)) for bound in (lower, upper, step)))
            case ast.BoolOp(operator, values):
                return ast.BoolOp(operator, list(map(self.container, values)))
            case ast.Tuple(values):
                return ast.Tuple(list(map(self.real, values)), ast.Load())
            case ast.Compare(left, operators, others):
                operand = self.real if all(isinstance(op, ast.Is | ast.IsNot) for op in operators) else self.scalar
                return ast.Compare(operand(left), operators, list(map(operand, others)))
        return None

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
        match item:
            case ast.withitem(ast.Call(function, arguments, keywords), None):
                made = _scope("context", self.visit(function))
                return ast.withitem(ast.Call(made, list(map(self.visit, arguments)), list(map(self.visit, keywords))))
        visited: ast.withitem = self.visit(item)
        return ast.withitem(_scope("context", visited.context_expr), visited.optional_vars)

    def visit(self, node: Any) -> Any:
        match node:
            case ast.Name(name, ast.Load()) if name in self.variables:
                return ast.copy_location(_scope("value", node), node)
            case ast.AugAssign(ast.Name(name)) if name in self.variables:
                settled = _assign(name, _scope("value", ast.Name(name, ast.Load())))
                return [ast.copy_location(settled, node), self.generic_visit(node)]
            case ast.Expr(ast.Call() as call):
                # A warning or a log record must name the model's code as its place, not the scope's.
                return ast.copy_location(ast.Expr(self.generic_visit(call)), node)  # type: ignore[arg-type]
            case ast.Try() | ast.TryStar() | ast.With():
                return self.guarded(self.generic_visit(node), ast.Expr(_scope("context", ast.Constant(None))))  # type: ignore[arg-type]
        if isinstance(node, NESTED):
            return node
        step = self.step(node)
        return self.generic_visit(node) if step is None else _scope("settle", step)

    def block(self, statements: list[ast.stmt], future: Future) -> list[ast.stmt]:
        # Before any statement is rewritten, which changes it in place.
        futures = [future]
        for statement in reversed(statements[1:]):
            futures.append(liveness.before([statement], futures[-1], self.variables))
        pairs = zip(statements, reversed(futures), strict=False)
        return [ast.copy_location(new, old) for old, later in pairs for new in self.statement(old, later)]

    def hold(self, name: str, value: ast.expr, future: Future) -> ast.stmt:
        readers = future.escapes[name]
        return _assign(name, value if readers == 1 else _scope("held", value, ast.Constant(readers)))

    def statement(self, node: ast.stmt, future: Future) -> list[ast.stmt]:
        name = _assigned(node)
        self.last_uses = set()
        if isinstance(node, ast.Assign | ast.AugAssign | ast.Return):
            reads = liveness.reads_in(node.value if isinstance(node, ast.Assign) and name else node)
            later = set() if isinstance(node, ast.Return) else future.live - {name}
            self.last_uses = {read for read in self.variables - later if reads[read] == 1}
        match node:
            case ast.Assign([ast.Name(name)], value) if name in self.variables:
                return [self.hold(name, self.deferred(value), future)]
            case ast.Assign([target], value) if _only_names(target):
                return [ast.Assign([target], _scope("container", self.real(value)))]
            case ast.AugAssign(ast.Name(name) as target, ast.Add(), value) if name in self.variables:
                left = self.deferred(ast.copy_location(ast.Name(name, ast.Load()), target))
                return [_assign(name, _scope("add", left, self.deferred(value), ast.Constant(True)))]
            case ast.Return(ast.Tuple() as value):
                return [ast.Return(_scope("settle", self.real(value)))]
            case ast.Return(value) if value is not None:
                return [ast.Return(_scope("settle", self.deferred(value)) if self.in_context else self.deferred(value))]
            case ast.If(test, body, orelse):
                return [ast.If(self.container(test), self.block(body, future), self.block(orelse, future))]
            case ast.For(target, items, body, []):
                future = liveness.after_each_turn(node, future, self.variables)
                return [self.loop(target, _scope("each", _scope("start_loop"), self.iterated(items)), body, future)]
            case ast.With(items, body):
                future = future.with_any_use_of(self.variables if liveness.skips_what_follows(node) else names_in(node))
                items, outer, self.in_context = list(map(self.context, items)), self.in_context, True
                body, self.in_context = self.block(body, future), outer
                return self.guarded(ast.With(items, [*body, ast.Expr(_scope("flush"))]))
            case ast.Pass() | ast.Expr(ast.Constant()):
                return [node]
        visited = self.visit(node)
        return [ast.Expr(_scope("unknown")), *(visited if isinstance(visited, list) else [visited])]

    def loop(self, target: ast.expr, items: ast.expr, body: list[ast.stmt], future: Future) -> ast.For:
        if isinstance(target, ast.Name):
            return ast.For(target, items, self.block(body, future), [])
        item = next(self.temporaries)
        unpacked = _scope("container" if _only_names(target) else "settle", ast.Name(item, ast.Load()))
        unpack = ast.Assign([self.visit(target)], unpacked)
        return ast.For(ast.Name(item, ast.Store()), items, [unpack, *self.block(body, future)], [])


def obstacle(function: ast.FunctionDef) -> str | None:
    """What in a function's code rules out rewriting it."""
    if not (function.args.posonlyargs or function.args.args):
        return "it does not name self"
    for node in ast.walk(function):
        name = node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""
        if type(node) in _UNSUPPORTED:
            return f"it uses {_UNSUPPORTED[type(node)]}; move that into a function of its own"
        if name in _FRAME_READERS or (name.startswith("__") and not name.endswith("__")):
            return f"it uses {name}; move that into a function of its own"
    return None


def rewrite(original: ast.FunctionDef, is_method: bool) -> ast.FunctionDef:
    """A function of the original's arguments, with a scope after self. Defaults are left to the caller."""
    function = copy.deepcopy(original)
    if not is_method:
        (function.args.posonlyargs or function.args.args).insert(0, ast.arg("_normkit_owner"))
    rewriter = _Rewriter(function)
    future, opening = liveness.before(function.body, liveness.NOTHING, rewriter.variables), []
    for name in rewriter.first:
        # An argument that a nested function sees cannot stay deferred.
        first = ast.Name(name, ast.Load())
        opening.append(rewriter.hold(name, first if name in rewriter.variables else _scope("value", first), future))
    function.body = [*opening, *rewriter.block(function.body, liveness.NOTHING)]
    function.decorator_list, function.returns = [], None
    arguments = function.args
    arguments.defaults, arguments.kw_defaults = [], [None] * len(arguments.kwonlyargs)
    for argument in ast.walk(arguments):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    (arguments.posonlyargs or arguments.args).insert(1, ast.arg(SCOPE))
    return ast.fix_missing_locations(function)
