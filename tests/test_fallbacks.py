"""A kernel that cannot be built, or a private name that is missing, costs speed and one warning."""

import functools

import joint
import pytest
import torch
from models import assert_all_near, images, pair
from oracle import Problem, check, run_numpy, run_torch
from processes import python

import normkit.torch as nk
from normkit._backends.cpu import compiler, plan, threads
from normkit._backends.cpu.kernels import entry
from normkit._core import backend
from normkit.torch._compat import private
from normkit.torch._run import backends

PROBLEMS = [
    Problem(
        "batch", (7, 3, 5), activation="relu", residual=True, masked=True, options={"ghost_size": 2, "renorm": (2, 1)}
    ),
    Problem("instance", (2, 3, 4, 5), order=(0, 2, 3, 1), activation="leaky_relu", residual=True),
    Problem("batch", (4, 3, 5), activation="silu", residual=True, training=False),
    Problem("layer", (4, 20)),
]


@pytest.fixture
def break_compiler(monkeypatch, use_backend):
    def fail_for(broken):
        def compile_or_fail(function, call):
            if broken(function):
                raise RuntimeError("planted")
            return real(function, call)

        use_backend("numba")
        monkeypatch.setattr(backend, "_warned", set())
        monkeypatch.setattr(compiler, "_compile", compile_or_fail)
        monkeypatch.setattr(compiler, "_kernel_or_none", functools.cache(compiler._kernel_or_none.__wrapped__))
        monkeypatch.setattr(plan, "_pass_for", functools.cache(plan._pass_for.__wrapped__))

    real = compiler._compile
    return fail_for


def assert_one_warning(caught):
    assert [str(w.message) for w in caught if "normkit" in str(w.message)][1:] == []


@pytest.mark.parametrize(
    "broken", [lambda function: True, lambda function: function is entry.backward], ids=["all", "backward"]
)
def test_layers_without_their_kernels(broken, break_compiler):
    break_compiler(broken)
    torch.compiler.reset()
    compiled = functools.partial(torch.compile, fullgraph=True, backend="aot_eager")
    with pytest.warns(RuntimeWarning, match="cannot build a kernel .*planted") as caught:
        for problem in PROBLEMS:
            check(problem, run_numpy)
            check(problem, functools.partial(run_torch, device="cpu"))
        for problem in PROBLEMS[:2]:
            check(problem, functools.partial(run_torch, device="cpu", wrap=compiled))
    assert_one_warning(caught)


def test_joint_steps_without_their_kernels(break_compiler, monkeypatch):
    break_compiler(lambda function: function.__name__ in ("write_input_gradient", "spread"))
    taken, x = joint.allow_everywhere(monkeypatch), joint.last(images(2, 3, 14, 14))
    with pytest.warns(RuntimeWarning, match="planted") as caught:
        assert_all_near(*(joint.outcome(model, [x]) for model in pair(joint.network())), 1e-9)
    assert_one_warning(caught)
    assert taken["covariance"] == taken["pooling"] == 0


def test_a_pytorch_without_openmp_runs_on_threads_of_our_own(use_backend, monkeypatch):
    monkeypatch.setattr(private, "library_path", lambda: "no such library")
    assert backends._pytorchs_team() is threads.own_team


def test_numbas_debugging_switch():
    code = """
import warnings, oracle, test_fallbacks
with warnings.catch_warnings(record=True, action="always") as caught:
    for problem in test_fallbacks.PROBLEMS:
        oracle.check(problem, oracle.run_numpy)
        oracle.check(problem, lambda *given: oracle.run_torch(*given, "cpu"))
print(*(warning.message for warning in caught), sep="\\n")
"""
    (message,) = python(code, "ignore", NUMBA_DISABLE_JIT="1").splitlines()
    assert "NUMBA_DISABLE_JIT is set" in message


# PyTorch's own code needs some of these names, so each is back once normkit has looked for it.
WITHOUT = """
import functools, importlib.util, sys, warnings, torch
places = [(functools.reduce(getattr, path.split(".")[:-1], torch), path.split(".")[-1]) for path in {paths}]
places = [(owner, name, getattr(owner, name)) for owner, name in places if name in vars(owner)]
for owner, name, _ in places:
    delattr(owner, name)
spec = importlib.util.spec_from_file_location("normkit.torch._compat.private", {file!r})
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])
for place in places:
    setattr(*place)
import test_fallbacks
with warnings.catch_warnings(record=True, action="always") as caught:
    test_fallbacks.use_everything()
print(sum("normkit" in str(warning.message) for warning in caught))
"""


def use_everything():
    from models import Block, assert_same
    from torch.utils.checkpoint import checkpoint

    for problem in PROBLEMS:
        check(problem, functools.partial(run_torch, device="cpu"))
    converted, original = pair(Block())
    assert_same(converted, original, images(), modes=(True, True, False))
    for reentrant in (False, True):
        layer = nk.BatchNorm1d(1)
        checkpoint(layer, torch.tensor([[9.0], [11.0]], requires_grad=True), use_reentrant=reentrant).sum().backward()
        assert (layer.running_mean, layer.num_batches_tracked) == (1, 1)
    x = images()
    torch.testing.assert_close(*(torch.func.grad(lambda x, m=m: m(x).sum())(x) for m in (converted, original)))
    torch.testing.assert_close(nk.fold(converted, x, report=str)(x), original(x))


WATCHERS = ["_C._are_functorch_transforms_active", "_C._len_torch_dispatch_stack"]


@pytest.mark.parametrize(
    "paths", [private.FUNCTIONS, sorted(set(private.FUNCTIONS) - set(WATCHERS))], ids=["all", "speed"]
)
def test_without_private_names(paths):
    assert python(WITHOUT.format(file=private.__file__, paths=paths), "ignore") == "1"


@pytest.mark.slow
@pytest.mark.parametrize("path", private.FUNCTIONS)
def test_without_each_private_name(path):
    assert python(WITHOUT.format(file=private.__file__, paths=[path]), "ignore") in ("0", "1")


@pytest.mark.parametrize("joined", [False, True])
@pytest.mark.slow
def test_compiled_autograd_after_an_eager_forward(joined, monkeypatch):
    from torch._dynamo import compiled_autograd

    torch.compiler.reset()
    taken = joint.allow_everywhere(monkeypatch) if joined else {}
    converted, original = pair(joint.network())
    for size in (14, 18, 22):
        x = joint.last(images(2, 3, size, size))
        original(x).cos().sum().backward()
        loss = converted(x).cos().sum()
        with compiled_autograd._enable(torch.compile(fullgraph=True, backend="aot_eager")):
            loss.backward()
    found = [{name: p.grad for name, p in m.named_parameters() if p.requires_grad} for m in (converted, original)]
    assert_all_near(*found, 1e-9)
    assert set(taken) == (set(joint.STEPS) if joined else set())
