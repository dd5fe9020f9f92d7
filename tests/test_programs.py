"""Random programs behave the same after `convert`, with the joint steps forced on."""

import joint
import pytest
from programs import mismatches

from normkit._backends.cpu import tuning
from normkit._core.activations import ACTIVATIONS
from normkit.torch._run.plan import Plan


def check(seeds, activations, folder, monkeypatch):
    taken, forward = joint.allow_everywhere(monkeypatch), Plan.forward
    monkeypatch.setattr(tuning, "INFERENCE_FROM", dict.fromkeys(tuning.INFERENCE_FROM, 0))

    def spy(plan, *arguments, **keywords):
        job = plan.job
        taken.update(add=job.has_residual, activation=bool(job.activation), sum=job.has_shortcut, sets=job.has_sets)
        return forward(plan, *arguments, **keywords)

    monkeypatch.setattr(Plan, "forward", spy)
    assert {seed: found for seed in seeds if (found := mismatches(seed, folder, activations))} == {}
    # Programs in which nothing is fused would prove nothing.
    assert {name for name, count in taken.items() if count >= 3} == {"add", "activation", "sum", "sets", *joint.STEPS}


def test_programs(tmp_path, monkeypatch):
    """With few activations, as each has kernels of its own to compile."""
    check(range(300), ("relu", "silu"), tmp_path, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("start", range(1000, 11_000, 1000))
def test_ten_thousand_programs(start, tmp_path, monkeypatch):
    check(range(start, start + 1000), tuple(ACTIVATIONS), tmp_path, monkeypatch)
