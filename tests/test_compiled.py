"""Under `torch.compile` a converted model keeps its fusions, its joint steps and its recomputation."""

import collections
import copy
import functools

import functorch.compile
import joint
import pytest
import torch
from joint import Tail, last, outcome
from models import Block, assert_all_near, images, pair, randomized
from observing import differences, observe
from programs import Homemade, StraightWriter, mismatches, straight_program
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch.utils.checkpoint import checkpoint
from torchvision.ops import FrozenBatchNorm2d

import normkit.torch as nk
from normkit._cli.bench import saved_bytes
from normkit.torch._run import compiled


@pytest.fixture
def taken(monkeypatch):
    torch.compiler.reset()
    return joint.allow_everywhere(monkeypatch)


class Graphs(list):
    """A back end that counts the operators of each graph, the forward one first. It may hand them to Inductor."""

    def __init__(self, inductor=False):
        self.inductor = inductor

    def note(self, graph, inputs, **options):
        calls = [node for node in graph.graph.nodes if isinstance(node.target, torch._ops.OpOverload)]
        self.append(collections.Counter(node.target.name().removeprefix("aten::").partition(".")[0] for node in calls))
        if len(self) == 1:
            clones = [node for node in calls if node.target is torch.ops.aten.clone.default]
            self.transposes = sum("memory_format" in node.kwargs and node.meta["val"].dim() == 4 for node in clones)
        return compile_fx_inner(graph, inputs, **options) if self.inductor else functorch.compile.make_boxed_func(graph)

    def compile(self, model, **options):
        def backend(graph, inputs):
            if self.inductor:
                with torch._functorch.config.patch(enable_autograd_cache=False):
                    return compile_fx(graph, inputs, inner_compile=self.note)
            partition = functorch.compile.min_cut_rematerialization_partition
            return aot_autograd(fw_compiler=self.note, partition_fn=partition)(graph, inputs)

        return torch.compile(model, fullgraph=True, backend=backend, **options)

    def ours(self, place):
        return {name.removeprefix("normkit::"): count for name, count in self[place].items() if "normkit" in name}


def assert_as_original(compiled, original, inputs, tolerance=1e-9):
    actual, wanted = outcome(compiled, inputs), outcome(original, inputs)
    assert_all_near(dict(zip(wanted, actual.values(), strict=True)), wanted, tolerance)


def networks(**options):
    original = randomized(joint.network()).double().to(memory_format=torch.channels_last)
    return nk.convert(copy.deepcopy(original), **options), original


@pytest.mark.parametrize("inductor", [False, True])
@pytest.mark.parametrize("low_memory", [False, True])
def test_the_graphs_have_our_operators(low_memory, inductor, taken):
    (converted, original), graphs = networks(low_memory=low_memory), Graphs(inductor)
    compiled = graphs.compile(converted)
    for _ in range(2):
        assert_as_original(compiled, original, [last(images(2, 3, 14, 14))])
    joined = {"pooling": 1, "measure_covariance": 2, "covariance": 2}
    assert graphs.ours(0) == {**joined, "track": 8 + 5 * low_memory, "repeat" if low_memory else "forward": 5}
    # Those whose output a convolution or a joint step would have saved.
    again = {"repeat": 4} if low_memory else {}
    assert graphs.ours(1) == {"pooling_backward": 1, "covariance_backward": 2, "backward": 5, **again}
    assert len(graphs) == 2 and graphs[0]["relu"] == 3  # those of the frozen block, which the compiler fuses


@pytest.mark.parametrize("low_memory", [False, True])
def test_dynamic_shapes_compile_once(low_memory, taken):
    (converted, original), graphs = networks(low_memory=low_memory), Graphs()
    compiled = graphs.compile(converted, dynamic=True)
    for shape in ((2, 3, 14, 18), (5, 3, 22, 14)):
        assert_as_original(compiled, original, [last(images(*shape))])
    assert len(graphs) == 2 and graphs.ours(0)["covariance"] == 2


def test_a_size_on_the_other_side_of_a_limit_does_not_compile_again():
    torch.compiler.reset()
    model, graphs = nk.convert(nn.Sequential(joint.stem(16), Tail(16, 96, nn.ReLU6))), Graphs()
    compiled = graphs.compile(model.to(memory_format=torch.channels_last), dynamic=True)
    for batch, size in ((8, 112), (2, 10)):
        compiled(last(torch.randn(batch, 16, size, size))).sum().backward()
    assert len(graphs) == 2 and "pooling" in graphs.ours(0)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_channels_first_model_is_transposed_only_at_its_ends(dynamic, taken):
    graphs, x = Graphs(), images(2, 3, 14, 14)
    converted, original = pair(nn.Sequential(nn.Conv2d(3, 32, 3), joint.stem(), joint.Bottleneck(), joint.Bottleneck()))
    compiled = graphs.compile(converted, dynamic=dynamic)
    assert_as_original(compiled, original, [x])
    assert compiled(x.requires_grad_()).stride() == original(x).stride()
    assert graphs.ours(0)["covariance"] == 2 and graphs.transposes == 2


def test_a_depthwise_convolution_is_left_to_pytorch(taken, monkeypatch):
    monkeypatch.setattr(compiled, "_WORTH_A_CALL", 0)
    (converted, original), graphs = pair(Tail(8, 16, size=3, groups=8, stride=2, bias=True)), Graphs()
    assert_as_original(graphs.compile(converted), original, [last(images(2, 8, 9, 9))])
    assert graphs.ours(1)["depthwise_backward"] == 1 and not graphs[1]["convolution_backward"]


class Breaks(nn.Module):
    def forward(self, x):
        torch._dynamo.graph_break()
        return x


@pytest.mark.filterwarnings("error:Dynamo")
def test_a_graph_break_costs_only_the_fusions_of_the_blocks_around_it(taken):
    def note(graph, inputs):
        calls.update(str(node.target) for node in graph.graph.nodes)
        return graph

    broken, calls = joint.Bottleneck(), collections.Counter()
    broken.shortcut = Breaks()
    converted, original = pair(nn.Sequential(joint.Bottleneck(), broken).to(memory_format=torch.channels_last))
    assert_as_original(torch.compile(converted, backend=note), original, [last(images(2, 32, 4, 4))])
    assert (calls["normkit.covariance.default"], calls["normkit.forward"]) == (1, 5)


def differences_when_compiled(converted, original, x, with_gradients=True):
    torch.compiler.reset()
    actual = observe(torch.compile(converted, fullgraph=True, backend="eager"), x, with_gradients)
    actual = {str(name).replace("_orig_mod.", ""): value for name, value in actual.items()}
    return differences(observe(original, x, with_gradients), actual)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, dy):
        return dy * 2


class Settings:
    @functools.cached_property
    def gain(self):
        return 3


class Idioms(Block):
    def __init__(self):
        super().__init__()
        self.gains, self.settings = {"low": 0.5}, Settings()
        assert self.settings.gain

    def forward(self, x):
        def halved(t):
            return t / 2

        y = self.relu(self.bn(x))
        parts, view = [], y.view
        parts.append(view(y.size(0), -1).type_as(x).view_as(x))
        parts += [Doubled.apply(self.other(x)), torch.ops.aten.relu(y), torch.add(y, x), halved(self.conv(x))]
        for _, gain in self.gains.items():
            parts.append(y * gain * self.settings.gain)
        return sum(parts) + getattr(y, "mean" if self.training else "amax")(0)


class InheritingBlock(Idioms):
    def forward(self, x):
        return self.relu(self.other(super().forward(x)))


class InheritingNorm(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x.clone()).type(x.dtype).relu()


@pytest.mark.parametrize("make", [Idioms, InheritingBlock, lambda: InheritingNorm(4)])
@pytest.mark.parametrize("training", [True, False])
def test_what_compiles_to_one_graph_still_does(make, training):
    assert differences_when_compiled(*[model.train(training) for model in pair(make())], images(), training) == []


class Selecting(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm = norm

    def forward(self, x):
        chosen = x[x[:, 0] > x[:, 0].mean()]
        return self.norm(chosen + chosen).relu()


@pytest.mark.parametrize("home", [nn, nk])
@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm", "GroupNorm"])
def test_a_batch_whose_size_depends_on_data(home, name):
    arguments = (2, 8) if name == "GroupNorm" else (8,)
    ours, original = [Selecting(getattr(owner, name)(*arguments)).double() for owner in (home, nn)]
    assert differences_when_compiled(nk.convert(ours), original, images(9, 8)) == []


def test_dynamic_sizes_that_the_model_fixes():
    class Fixed(Block):
        def forward(self, x):
            return self.relu(self.bn(x + torch.ones(2, 4, 3, 3)))

    (converted, original), x = pair(Fixed()), images(2, 4, 3, 3)
    torch.testing.assert_close(torch.compile(converted, fullgraph=True, backend="eager", dynamic=True)(x), original(x))


def check_programs(seeds, folder):
    for seed in seeds:
        assert differences_when_compiled(*straight_program(seed, folder, StraightWriter)) == [], seed


def test_programs(taken, tmp_path):
    check_programs(range(6), tmp_path)


@pytest.mark.slow
def test_many_programs(taken, tmp_path):
    check_programs(range(100, 250), tmp_path)


@pytest.mark.slow
def test_programs_with_graph_breaks(taken, tmp_path):
    def compile_anew(model):
        torch.compiler.reset()
        model.compile(backend="eager")

    found = {seed: mismatches(seed, tmp_path, ("relu", "silu"), compile_anew) for seed in range(20)}
    assert not any(found.values()), found


def test_joint_steps_on_the_gpu_kernels(taken, use_backend):
    device, graphs = use_backend("triton"), Graphs()
    model = randomized(nn.Sequential(joint.stem(8), Tail(8, 40))).to(device, torch.bfloat16)
    eager, x = nk.convert(model.to(memory_format=torch.channels_last)), last(torch.randn(2, 8, 9, 11).bfloat16())
    assert_as_original(graphs.compile(copy.deepcopy(eager)), eager, [x.to(device)], tolerance=1e-2)
    assert graphs.ours(1) == {"pooling_backward": 1, "covariance_backward": 1}


@pytest.mark.parametrize(
    "norm",
    [
        lambda: nn.BatchNorm2d(8),
        lambda: nn.GroupNorm(2, 8),
        lambda: nn.InstanceNorm2d(8, affine=True),
        lambda: nn.LayerNorm(4),
        lambda: nk.BatchNorm2d(8, ghost_size=2),
        lambda: FrozenBatchNorm2d(8),
        Homemade,
    ],
)
def test_low_memory_saves_less_with_the_same_results(norm):
    torch.compiler.reset()
    activation = nn.Identity() if norm is Homemade else nn.SiLU()
    converted, original = pair(nn.Sequential(norm(), activation, nn.Conv2d(8, 1, 1)))
    low, x = Graphs().compile(nk.convert(converted, low_memory=True)), images(64, 8, 4, 4).requires_grad_()
    assert_as_original(low, original, [x])
    assert saved_bytes(lambda: low(x)) < 1.5 * x.nbytes


@pytest.mark.parametrize("shape", [(2, 8, 5, 5), (2, 8, 40, 40)])
@pytest.mark.parametrize("layout", [last, torch.Tensor.contiguous])
def test_low_memory_keeps_the_bits_of_the_gradients(layout, shape, device):
    torch.compiler.reset()
    model = randomized(nn.Sequential(nn.BatchNorm2d(8), nn.SiLU(), nn.Conv2d(8, 1, 1))).to(device)
    models, x = [nk.convert(copy.deepcopy(model), low_memory=low) for low in (True, False)], torch.randn(shape)
    low, usual = (outcome(Graphs().compile(model), [layout(x).to(device)]) for model in models)
    assert all(torch.equal(low[name], usual[name]) for name in usual)


@pytest.mark.parametrize("low_memory", [False, True])
@pytest.mark.parametrize("inside", [False, True])
def test_a_checkpoint_updates_once_a_call(inside, low_memory, taken):
    converted, original = pair(nn.Sequential(joint.stem(8), Tail(8, 40), Tail(40, 8)))
    model, x = nk.convert(converted, low_memory=low_memory), last(images(2, 8, 6, 6)).requires_grad_()
    inner = model if inside else Graphs().compile(model)

    def run(x):
        return checkpoint(inner, x, use_reentrant=False)

    gradients = [
        torch.autograd.grad((f(x) * f(x)).sin().sum(), x)[0]
        for f in (Graphs().compile(run) if inside else run, original)
    ]
    assert_all_near(model.state_dict() | {"dx": gradients[0]}, original.state_dict() | {"dx": gradients[1]}, 1e-9)


def test_reduce_overhead(taken):
    """On a GPU the third step is a CUDA graph's replay."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    converted, original = (model.to(device) for model in networks(low_memory=True))
    compiled = torch.compile(converted, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        assert_as_original(compiled, original, [last(images(2, 3, 14, 14)).to(device)])
