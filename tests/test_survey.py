"""`convert` finds every module that takes part in a fusion, and `explain` tells what then runs."""

import pytest
import torch
import torchvision
from models import Block, assert_same, images, pair
from torch import nn

import normkit.torch as nk


@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v2"])
def test_explain_tells_what_runs(name, fusions):
    model = nk.convert(torchvision.models.get_model(name))
    model(torch.randn(2, 3, 32, 32))
    rows = nk.explain(model)
    assert sorted(fusions) == sorted(row.fused for row in rows)
    assert all(row.fused or row.note for row in rows) and "fused with" in str(rows)
    assert sum(map(bool, fusions)) == {"resnet18": 17, "mobilenet_v2": 45}[name]


class Returning(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x)


class Adding(Returning):
    def forward(self, x):
        return x + self.inner(x)


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_a_norm_is_fused_through_modules_that_only_return_it(depth, fusions):
    inner = nn.BatchNorm2d(4)
    for _ in range(depth):
        inner = Returning(inner)
    converted, original = pair(Adding(inner))
    assert_same(converted, original, images(), modes=[True])
    assert fusions == [row.fused for row in nk.explain(converted)] == ["add"]


class Decoder(Block):
    def forward(self, x, embedding=None):
        return self.relu(self.bn(x)) if embedding is None else x + embedding


class Tiling(Returning):
    def forward(self, x):
        if x.shape[-1] > 512:
            return x
        return self.inner(x)


def test_a_block_that_only_one_branch_reaches_is_followed_down_both_of_its_own(fusions):
    converted, original = pair(Tiling(Decoder()))
    assert_same(converted, original, images(), modes=[True])
    assert fusions == ["relu"]


class WithHelpers(Block):
    def stem(self, x):
        return self.relu(self.bn(x))

    def features(self, x):
        return self.conv(self.stem(x))

    def forward(self, x):
        return self.features(x)


class Backbone(Returning):
    def forward(self, x):
        return self.inner.features(x)


@pytest.mark.parametrize("build", [WithHelpers, lambda: Backbone(WithHelpers())], ids=["its own", "a submodule's"])
def test_a_fusion_deep_in_helper_methods(build, fusions):
    converted, original = pair(build())
    assert_same(converted, original, images(), modes=[True])
    assert fusions == [nk.explain(converted)[0].fused] == ["relu"]


class Reshaping(Block):
    def forward(self, x):
        return x.new_tensor(self.bn(x))


class Matching(Block):
    def forward(self, x):
        match x.dim():
            case 4:
                return self.relu(self.bn(x))


@pytest.mark.parametrize(("kind", "note"), [(Reshaping, "other code follows"), (Matching, "it uses match;")])
def test_notes_are_in_the_users_words(kind, note):
    assert note in nk.explain(nk.convert(kind()))[0].note
