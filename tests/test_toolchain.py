"""Compilers, exporters and transforms, on converted models."""

import copy
import functools

import pytest
import torch
from models import Block, assert_all_near, images, pair, results
from oracle import Problem, assert_near, check, run_torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import normkit.torch as nk
from normkit._core.settings import Norm


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def every_norm():
    norms = (
        nn.GroupNorm(2, 4),
        nn.SiLU(),
        nn.InstanceNorm2d(4, affine=True),
        nn.LayerNorm(6),
        nn.GELU(),
        nn.RMSNorm(6),
    )
    return nn.Sequential(Block(), *norms)


def traced(model, **options):
    return torch.compile(model, fullgraph=True, backend="aot_eager", **options)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(("backend", "height"), [("inductor", 5), ("aot_eager", 9)])
def test_dynamic_shapes(layout, backend, height):
    """Inductor fixes the height of any convolution that it trains, so there only the batch changes."""
    converted, original = pair(every_norm())
    compiled = torch.compile(converted, fullgraph=True, dynamic=True, backend=backend)
    for shape, stance in (((3, 4, 5, 6), "default"), ((7, 4, height, 6), "fail_on_recompile")):
        x = images(*shape)
        for training in (True, False):
            with torch.compiler.set_stance(stance):
                actual = results(compiled.train(training), [x.contiguous(memory_format=layout)])
            wanted = results(original.train(training), [x])
            assert_all_near(dict(zip(wanted, actual.values(), strict=True)), wanted, 1e-9)


@pytest.mark.parametrize(
    "problem",
    [
        Problem(
            "batch",
            (7, 3, 5),
            activation="relu",
            residual=True,
            masked=True,
            options={"ghost_size": 2, "renorm": (1.2, 0.3)},
        ),
        Problem("batch", (1, 3), options={"allow_single": True}),
        Problem("batch", (4, 3, 5), residual=True, affine=False, options={"unbiased_running_var": False}),
        Problem("batch", (4, 3, 5), activation="silu", residual=True, masked=True, training=False),
        Problem("instance", (2, 3, 4, 5), torch.bfloat16, (0, 2, 3, 1), "relu", residual=True),
        Problem("group", (2, 4, 20), groups=2, masked=True),
        Problem("group", (2, 4, 2**14), groups=2, activation="gelu", residual=True),
        Problem("rms", (2, 4, 20), activation="relu"),
    ],
)
def test_every_setting_compiles(problem, device):
    check(problem, functools.partial(run_torch, device=device, wrap=traced))


def test_plain_average_compiles():
    layer = nk.BatchNorm1d(1, momentum=None)
    for values in ([[9.0], [11.0]], [[19.0], [21.0]]):
        traced(layer)(torch.tensor(values))
    assert (layer.running_mean, layer.num_batches_tracked) == (15, 2)


@pytest.mark.parametrize(
    ("make", "bounds"), [(lambda: nk.BatchNorm1d(3), tuple), (lambda: nk.convert(nn.BatchNorm1d(3)), list)]
)
def test_a_renorm_schedule_does_not_recompile_at_every_step(make, bounds):
    layer, x = make(), torch.randn(8, 3) * 5
    twin, compiled = copy.deepcopy(layer), traced(layer)
    for step in range(12):
        layer.renorm = twin.renorm = bounds([1.1 + step / 10, 0.1 + step / 10])
        assert_near(compiled(x), twin(x), 1e-6)


@pytest.mark.parametrize("inside", [False, True])
def test_one_update_under_compile_and_checkpoint(inside):
    layer, x = nk.BatchNorm1d(1), torch.tensor([[9.0], [11.0]], requires_grad=True)
    run = functools.partial(checkpoint, layer if inside else traced(layer), use_reentrant=False)
    (traced(lambda x: run(x)) if inside else run)(x).square().sum().backward()
    assert (layer.running_mean.item(), layer.num_batches_tracked) == (1, 1)


def test_operators_are_declared_correctly():
    x, weight = torch.randn(4, 3, 5, requires_grad=True), torch.randn(3, requires_grad=True)
    state = (torch.zeros(3), torch.ones(3), torch.tensor(0), None)
    settings = Norm("batch", 1e-5, "silu")._asdict() | {"threads": 2, "updates": True, "momentum": 0.1}
    torch.library.opcheck(
        torch.ops.normkit.forward.default,
        (x, weight, None, torch.randn_like(x).requires_grad_(), None, *state),
        settings,
    )


def test_per_sample_gradients():
    def gradients(model):
        def loss(parameters, x):
            return torch.func.functional_call(model.eval(), parameters, x[None]).sin().sum()

        return torch.func.vmap(torch.func.grad(loss), (None, 0))(dict(model.named_parameters()), x)

    x = images()
    torch.testing.assert_close(*map(gradients, pair(every_norm())))


def test_vmap_refuses_to_share_running_statistics():
    with pytest.raises(RuntimeError, match="under vmap"):
        torch.func.vmap(nk.BatchNorm1d(3))(torch.randn(2, 4, 3))


@pytest.mark.parametrize("training", [False, True])
def test_meta_tensors(training):
    with torch.device("meta"):
        model = nk.convert(every_norm()).train(training)
        model(torch.empty(3, 4, 6, 6)).sum().backward()
    assert model[0].bn.weight.grad.is_meta
    assert model.to_empty(device="cpu")[0].bn.running_mean.is_cpu


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("strict", [False, True])
def test_export_has_standard_operators_only(training, strict):
    converted, original = (model.train(training) for model in pair(every_norm()))
    program = torch.export.export(converted, (images(),), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}], strict=strict)
    assert not any("normkit" in str(node.target) for node in program.graph.nodes)
    x, exported = images(5, 4, 6, 6), program.module()
    assert_near(exported(x), original(x), 1e-9)
    assert_near(exported.state_dict()["0.bn.running_var"], original[0].bn.running_var, 1e-9)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_onnx_runtime_errs_no_more_than_with_pytorch(dtype, tmp_path):
    onnx, onnxruntime = map(pytest.importorskip, ("onnx", "onnxruntime"))
    x, errors = images(32, 4, 6, 6), []
    for model in pair(every_norm()):
        wanted, path = model.eval()(x), tmp_path / f"{len(errors)}.onnx"
        torch.onnx.export(model.to(dtype), (x.to(dtype),), path, input_names=["x"], verbose=False)
        assert {node.domain for node in onnx.load(path).graph.node} == {""}
        (y,) = onnxruntime.InferenceSession(path).run(None, {"x": x.to(dtype).numpy()})
        errors.append((torch.tensor(y) - wanted).norm())
    assert errors[0] <= 2 * errors[1]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no TorchScript")
def test_torchscript():
    converted, original = (model.eval() for model in pair(every_norm()))
    x = images(5, 4, 6, 6)
    assert_near(torch.jit.trace(converted, images())(x), original(x), 1e-9)
    with pytest.raises(RuntimeError, match="revert"):
        torch.jit.script(converted)
    assert_near(torch.jit.script(nk.revert(converted))(x), original(x), 1e-9)


@pytest.mark.filterwarnings("ignore")
def test_quantization_of_normkits_own_layers_says_to_revert():
    from torch.ao import quantization

    model = nn.Sequential(quantization.QuantStub(), nn.Conv2d(4, 4, 1), nk.BatchNorm2d(4), nn.ReLU()).eval()
    with pytest.raises(RuntimeError, match="revert"):
        quantization.fuse_modules(model, ["1", "2", "3"])
    model.qconfig = quantization.default_qconfig
    with pytest.raises(RuntimeError, match="revert"):
        quantization.convert(quantization.prepare(model))(images().float())
    assert isinstance(quantization.fuse_modules(nk.revert(model), ["1", "2", "3"])[2], nn.Identity)


def test_tensor_subclasses_and_nested_tensors():
    class Tagged(torch.Tensor):
        pass

    converted, original = pair(every_norm())
    x = images()
    y = converted(x.as_subclass(Tagged))
    assert type(y) is Tagged
    assert_near(y, original(x), 1e-9)
    rows = torch.nested.nested_tensor([torch.randn(2, 6), torch.randn(3, 6)], layout=torch.jagged)
    assert_near(nk.LayerNorm(6)(rows).values(), nn.LayerNorm(6)(rows).values(), 1e-6)


def test_flop_counter_sees_a_model_that_has_run():
    from torch.utils._python_dispatch import TorchDispatchMode

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            seen.append(str(function))
            return function(*arguments, **keywords or {})

    seen, layer, x = [], nk.LayerNorm(6), torch.randn(2, 6)
    layer(x)
    with Recorder():
        layer(x)
    assert "aten.native_layer_norm.default" in seen
