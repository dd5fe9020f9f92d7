"""`convert` reads source, so each recent addition to the language gets a program."""

import sys
import warnings

import pytest
from models import assert_same, images, pair

import normkit.torch as nk

PREAMBLE = """
import functools
from typing import TYPE_CHECKING

import torch
from models import Block

if TYPE_CHECKING:
    from torch import Tensor


def logged(function):
    @functools.wraps(function)
    def wrapper(*arguments, **keywords):
        return function(*arguments, **keywords)

    return wrapper
"""
GENERIC = """
class Model[Unused](Block):
    def forward[Array](self, x: Array) -> Array:
        return self.relu(self.bn(x))
"""
TYPE_PARAMETER_IN_USE = """
class Model(Block):
    def forward[Array](self, x: Array) -> Array:
        return self.relu(self.bn(x)) * len(Array.__name__)
"""
ALIAS = """
class Model(Block):
    def forward(self, x):
        y = self.bn(x)
        type Late = y
        return self.relu(self.other(x)) + Late.__value__
"""
UNDEFINED_ANNOTATIONS = """
class Model(Block):
    def forward(self, x: Tensor, scale: Tensor | None = None) -> Tensor:
        def doubled(y: Tensor) -> Tensor:
            return y * 2

        return doubled(self.relu(self.bn(x)))
"""
UNDEFINED_ANNOTATIONS_OF_A_NORM = """
class Norm(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(6))

    def forward(self, x: Tensor, gate: Tensor | None = None) -> Tensor:
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.weight


class Model(Block):
    def __init__(self):
        super().__init__()
        self.norm = Norm()

    @logged
    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.relu(self.bn(x)), None)
"""
TEMPLATE = """
class Model(Block):
    def forward(self, x):
        y = self.other(x)
        return self.relu(self.bn(x)) + t"{y}".values[0]
"""
LAZY_IMPORTS = """
lazy import torch.nn.functional as F
lazy from torch import relu
lazy import not_installed


class Model(Block):
    def forward(self, x):
        if x.dim() == 1:
            return not_installed.run(x)
        return F.relu(self.bn(x)) * relu(self.other(x))
"""
UNPACKING_COMPREHENSION = """
class Model(Block):
    def forward(self, x):
        y = self.other(x)
        return self.relu(self.bn(x)) + torch.stack([*part for part in (y[:1], y[1:])])
"""
DOUBTFUL = r"""
class Model(Block):
    def forward(self, x):
        "Gives $\gamma x$."
        return self.relu(self.bn(x)) if x.dim() is 4 else x
"""


def since(minor, source, name, fused="relu"):
    too_old = pytest.mark.skipif(sys.version_info < (3, minor), reason=f"needs Python 3.{minor}")
    return pytest.param(source, fused, id=name, marks=too_old)


@pytest.mark.parametrize(
    ("source", "fused"),
    [
        since(12, GENERIC, "generic"),
        since(12, TYPE_PARAMETER_IN_USE, "type parameter in use"),
        since(12, ALIAS, "alias", fused=""),
        since(12, DOUBTFUL, "syntax warnings"),
        since(14, UNDEFINED_ANNOTATIONS, "undefined annotations"),
        since(14, UNDEFINED_ANNOTATIONS_OF_A_NORM, "undefined annotations of a norm"),
        since(14, TEMPLATE, "template"),
        since(15, LAZY_IMPORTS, "lazy imports"),
        since(15, UNPACKING_COMPREHENSION, "unpacking comprehension"),
    ],
)
def test_programs_are_fused_and_unchanged(source, fused, tmp_path):
    (path := tmp_path / "program.py").write_text(PREAMBLE + source)
    with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
        exec(compile(path.read_text(), path, "exec"), namespace := {"__name__": "program"})
    with warnings.catch_warnings(action="error"):
        converted, original = pair(namespace["Model"]())
    assert {row.layer: row.fused for row in nk.explain(converted)}["bn"] == fused
    for _ in range(4):  # so that the block is replayed
        assert_same(converted, original, images())
