"""A GPU kernel serves only once it has passed a trial on the card at hand."""

import copy
import functools

import joint
import pytest
import test_modulation
import torch
from models import assert_all_near
from oracle import Problem, check, run_torch

import normkit.torch as nk
from normkit._core import backend, cache
from normkit.torch._modules import calls
from normkit.torch._run import sync

pytest.importorskip("triton")
from normkit._backends.triton import runtime, verdicts

LAST = (0, 2, 3, 1)
BF16 = torch.bfloat16
WITH_MORE = [("layer", "modulated silu"), ("group", "modulated silu"), ("instance", "prelu"), ("batch", "modulated")]
SMALL = Problem("batch", (3, 4, 5), activation="relu", residual=True)


@pytest.fixture
def device(use_backend, tune, monkeypatch, tmp_path):
    """With trials, on small tiles, and no verdict yet."""
    tune(tile_bytes=1024, fan=2, tiles_a_reducer=1, programs_a_multiprocessor=8, longest_whole_row=64)
    monkeypatch.setattr(verdicts, "ENABLED", True)
    monkeypatch.setattr(verdicts, "_verdicts", {})
    monkeypatch.setattr(backend, "_warned", set())
    monkeypatch.setattr(runtime, "cache_folder", lambda: tmp_path)
    return use_backend("triton")


@pytest.fixture
def launched(monkeypatch):
    """The kernels that really ran. A fault can be planted after each, as `launched.fault(step, variant, arrays)`."""

    class Launched(list):
        fault = None

    def launch(kernel, programs, arrays, *rest):
        real(kernel, programs, arrays, *rest)
        if runtime._rehearsal.kernels is None:
            seen.append(kernel)
            step, variant = (kernel.function.__name__, *kernel.constants)[-2:]
            named = dict(zip(kernel.function.arg_names, arrays, strict=False))
            _ = seen.fault and seen.fault(step, variant, named)

    seen, real = Launched(), runtime.Kernel.launch
    monkeypatch.setattr(runtime.Kernel, "launch", launch)
    return seen


def restart():
    verdicts._verdicts.clear()
    backend._warned.clear()
    cache.plans.clear()


@pytest.mark.parametrize(
    "problem",
    [
        SMALL,
        Problem("batch", (4, 24, 8, 8), BF16, LAST, "silu"),
        Problem("batch", (5, 2, 64), activation="leaky_relu", masked=True, options={"renorm": (2, 1), "ghost_size": 2}),
        Problem("batch", (3, 3, 4, 4), torch.float64, LAST, "hardswish", residual=True, training=False),
        Problem("instance", (2, 2, 9), torch.float16, affine=False),
        Problem("group", (2, 6, 4, 4), order=LAST, groups=2),
        Problem("layer", (5, 24), BF16, activation="gelu"),
        Problem("rms", (3, 100), activation="relu6", residual=True),
        Problem("layer", (2, 200), activation="relu"),
    ],
    ids=lambda problem: f"{problem.kind} {problem.activation}",
)
def test_every_kernel_that_a_call_launches_has_had_its_trial(problem, device, launched):
    def run(problem, data):
        run_torch(problem, data, device)
        tried = set(launched)
        assert list(verdicts._verdicts.values()) == ["passed"]
        launched.clear()
        found = run_torch(problem, data, device)
        assert launched and set(launched) <= tried
        return found

    check(problem, run)


@pytest.mark.parametrize(
    ("kind", "variant"),
    [("rms", "modulated"), *(pytest.param(*case, marks=pytest.mark.slow) for case in WITH_MORE)],
)
def test_sums_modulation_and_prelu_pass_their_trials(kind, variant, device):
    for seed in range(2):
        test_modulation.check(seed, kind, variant, 200, device)
    assert set(verdicts._verdicts.values()) == {"passed"}


@pytest.mark.parametrize("faulty", [False, True])
@pytest.mark.filterwarnings("ignore:normkit")
def test_a_bare_rms_norms_trial_reaches_the_negative_side(faulty, device, launched):
    launched.fault = lambda step, variant, arrays: faulty and variant.backward and arrays["dslope"].zero_()
    layer, slope = nk.RMSNorm(8, elementwise_affine=False), torch.ones(1, device=device, requires_grad=True)
    layer(torch.randn(3, 8, device=device), activation="prelu", negative_slope=slope)
    verdict = next(iter(verdicts._verdicts.values()))
    assert verdict.startswith("wrong dslope, off by 1.0" if faulty else "passed")


def spoil(name, backward):
    def fault(step, variant, arrays):
        if variant.backward == backward and arrays[name] is not None:
            arrays[name].view(-1)[-1] += 1

    return fault


def refuse(step, variant, arrays):
    if variant.backward:
        raise RuntimeError("planted")


FAULTS = {
    "wrong y": spoil("out", backward=False),
    "wrong running_var": spoil("running_var", backward=False),
    "wrong running_mean": spoil("running_mean", backward=False),
    "wrong dx": spoil("out", backward=True),
    "wrong dweight": spoil("dgamma", backward=True),
    "wrong dresidual": spoil("dresidual", backward=True),
    "RuntimeError: planted": refuse,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_kernel_costs_one_warning_and_no_result(fault, device, launched):
    launched.fault, random_state = FAULTS[fault], torch.get_rng_state()
    with pytest.warns(RuntimeWarning, match=f"Please report this: {fault}.*Triton .*relu") as caught:
        check(SMALL, functools.partial(run_torch, device=device))
        launched.clear()
        check(
            Problem("batch", (4, 4, 7), activation="relu", residual=True), functools.partial(run_torch, device=device)
        )
    assert len(caught) == 1 and not launched and torch.equal(torch.get_rng_state(), random_state)


def test_a_kernel_that_does_not_compile(device, monkeypatch):
    monkeypatch.setattr(runtime, "build", lambda kernels: 1 / 0)
    with pytest.warns(RuntimeWarning, match="ZeroDivisionError"):
        check(SMALL, functools.partial(run_torch, device=device))
    compiled = functools.partial(torch.compile, fullgraph=True, backend="aot_eager")
    check(SMALL, functools.partial(run_torch, device=device, wrap=compiled))


def test_verdicts_last_but_errors_do_not(device, launched, tmp_path):
    def launches_of_a_call():
        restart()
        launched.clear()
        check(SMALL, functools.partial(run_torch, device=device))
        return len(launched)

    launched.fault = refuse
    with pytest.warns(RuntimeWarning, match="planted"):
        launches_of_a_call()
    launched.fault = None
    assert launches_of_a_call() > launches_of_a_call() == 2
    (path,) = tmp_path.glob("normkit/*")
    path.write_bytes(b"pas\xff")
    launched.fault = FAULTS["wrong dx"]
    for wanted in (True, False):
        with pytest.warns(RuntimeWarning, match="wrong dx"):
            assert bool(launches_of_a_call()) == wanted


def test_no_folder_for_the_verdicts(device, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setattr(runtime, "cache_folder", lambda: tmp_path / "file")
    check(SMALL, functools.partial(run_torch, device=device))
    assert list(verdicts._verdicts.values()) == ["passed"]


def test_a_first_call_during_capture_waits_for_no_trial(device, launched, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(runtime, "capturing", lambda device: True)
        check(SMALL, functools.partial(run_torch, device=device))
    assert not launched
    check(SMALL, functools.partial(run_torch, device=device))
    assert launched


@pytest.mark.parametrize("faulty", [False, True])
@pytest.mark.filterwarnings("ignore:normkit")
def test_a_trial_makes_no_collective_and_a_failed_one_drops_none(faulty, device, launched, monkeypatch):
    made = []
    monkeypatch.setattr(calls, "sync_group", lambda layer: "the only rank")
    monkeypatch.setattr(sync, "distributed", Alone(made))
    launched.fault = FAULTS["wrong y"] if faulty else None
    x = torch.randn(3, 4, 5, device=device, requires_grad=True)
    found = [joint.outcome(kind(4, device=device), [x]) for kind in (nk.SyncBatchNorm, torch.nn.BatchNorm1d)]
    assert_all_near(*found, 1e-5)
    assert made == [(torch.float64, (1, 3, 4)), (torch.float64, (4, 2))]
    assert (list(verdicts._verdicts.values()) == ["passed"]) != faulty


class Alone:
    get_world_size, get_rank = staticmethod(lambda group: 1), staticmethod(lambda group: 0)

    def __init__(self, made):
        self.all_reduce = lambda tensor, group: made.append((tensor.dtype, tuple(tensor.shape)))


@pytest.mark.parametrize(
    ("step", "build", "kernel", "output"),
    [
        ("covariance", joint.Tail, "write_input_gradient", "dx"),
        ("covariance", lambda: joint.Tail(activation=torch.nn.SiLU), "write_parameter_gradients", "dweight"),
        ("pooling", lambda: joint.stem(8), "spread", "dx"),
    ],
)
def test_joint_steps(step, build, kernel, output, device, launched, monkeypatch, tmp_path):
    taken, model = joint.allow_everywhere(monkeypatch), nk.convert(build()).to(device, BF16)
    x = joint.last(torch.randn(2, 8, 4, 4).to(device, BF16))
    wanted = joint.outcome(copy.deepcopy(model), [x])
    assert taken.pop(step) == 1 and set(verdicts._verdicts.values()) == {"passed"}
    restart()
    for path in tmp_path.glob("normkit/*"):
        path.unlink()
    launched.fault = lambda name, variant, arrays: name == kernel and arrays[output].view(-1)[3:4].add_(50)
    with pytest.warns(RuntimeWarning, match="wrong d"):
        assert_all_near({"y": joint.outcome(model, [x])["y"]}, {"y": wanted["y"]}, 2e-2)
    assert not taken[step]
