"""What later code may do with each variable. In doubt, it may do anything."""

import ast
from collections import Counter
from typing import NamedTuple

MANY = 1 << 20
METADATA = ("shape", "ndim", "dtype", "device")


def names_in(*nodes: ast.AST) -> set[str]:
    return {part.id for node in nodes for part in ast.walk(node) if isinstance(part, ast.Name)}


def reads_in(node: ast.AST, only_escaping: bool = False) -> Counter[str]:
    """The most times that one evaluation can mention each name.

    A value does not escape by being a term of a sum, or by telling its shape or type.
    """

    def within(*parts: ast.AST) -> Counter[str]:
        return sum((reads_in(part, only_escaping) for part in parts), Counter())

    match node:
        case ast.Name(name):
            return Counter([name])
        case ast.IfExp(test, body, orelse):
            return within(test) + (within(body) | within(orelse))
        case ast.BinOp(left, ast.Add(), right) if only_escaping:
            return within(*(term for term in (left, right) if not isinstance(term, ast.Name)))
        case ast.Attribute(ast.Name(), name) if only_escaping and name in METADATA:
            return Counter()
    return within(*ast.iter_child_nodes(node))


def skips_what_follows(statement: ast.AST) -> bool:
    if isinstance(statement, ast.For | ast.While):
        return any(map(skips_what_follows, statement.orelse))
    return isinstance(statement, ast.Break | ast.Continue) or any(
        map(skips_what_follows, ast.iter_child_nodes(statement))
    )


class Future(NamedTuple):
    live: set[str]  # may be read again
    escapes: Counter[str]  # how many times, at most

    def with_any_use_of(self, names: set[str]) -> "Future":
        return Future(self.live | names, self.escapes | Counter(dict.fromkeys(names, MANY)))

    def after(self, *nodes: ast.AST, assigned: str | None = None) -> "Future":
        """As seen from before these expressions, and from before the assignment of their value."""
        escapes = Counter({name: count for name, count in self.escapes.items() if name != assigned})
        reads = sum((reads_in(node, only_escaping=True) for node in nodes), Counter())
        return Future(self.live - {assigned} | names_in(*nodes), escapes + reads)

    def either(self, other: "Future") -> "Future":
        return Future(self.live | other.live, self.escapes | other.escapes)


NOTHING = Future(set(), Counter())


def before(statements: list[ast.stmt], future: Future, variables: set[str]) -> Future:
    for statement in reversed(statements):
        match statement:
            case ast.Assign([ast.Name(name)], value):
                future = future.after(value, assigned=name)
            case ast.Return():
                future = NOTHING.after(statement)
            case ast.If(test, body, orelse):
                future = before(body, future, variables).either(before(orelse, future, variables)).after(test)
            case _ if skips_what_follows(statement):
                future = future.with_any_use_of(variables)
            case ast.Assign() | ast.Expr():
                future = future.after(statement)
            case _:
                future = future.with_any_use_of(names_in(statement))
    return future


def after_each_turn(loop: ast.For, future: Future, variables: set[str]) -> Future:
    if any(map(skips_what_follows, loop.body)):
        return future.with_any_use_of(variables)
    once = future.either(before(loop.body, future, variables))
    twice = once.either(before(loop.body, once, variables))
    growing = {name for name, count in twice.escapes.items() if count > once.escapes[name]}
    return twice.with_any_use_of(growing)
