"""Small problems for each variant, with ragged edges and split sums, and their results by the formulas.

The formulas run in float64 on the CPU, so nothing that the card does wrong can reach them.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from normkit._backends import reference
from normkit._backends.triton.joint import TritonPointwise, TritonPool, kept_by_pointwise
from normkit._backends.triton.plan import Build, Sharing, kernels_for, statistics_bytes
from normkit._backends.triton.tuning import Products
from normkit._core.activations import ACTIVATIONS
from normkit._core.backend import Kernels, PointwiseInputs
from normkit._core.call import Call, Job, Saved, saved_by
from normkit._core.layout import Layout, Window
from normkit._core.settings import Norm

Results = dict[str, Tensor | None]

_CPU = torch.device("cpu")
_FORMULAS = reference.for_tensors(torch)._replace(in_float64=True)
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}
_NEAR_A_KINK = 1e-2


class _Values:
    """Seeded inputs on the CPU. Those for a rehearsal are not filled."""

    def __init__(self, filled: bool) -> None:
        self.generator = torch.Generator().manual_seed(0) if filled else None

    def __call__(self, dtype: str, *shape: int, mean: float = 0.0, spread: float = 1.0) -> Tensor:
        values = torch.empty(shape, dtype=torch.float32, device=_CPU)
        if self.generator is not None:
            values.uniform_(mean - spread, mean + spread, generator=self.generator)
        return values.to(getattr(torch, dtype))


def _unwritten(like: Tensor, device: torch.device) -> Tensor:
    return torch.full(like.shape, math.nan, dtype=like.dtype, device=device)


def _mismatch(actual: Results, expected: Results, least_tolerance: float = 0.0) -> str | None:
    for name, wanted in expected.items():
        if wanted is not None and (found := actual.get(name)) is not None:
            largest = float(wanted.abs().max()) or 1.0
            error = float((found.cpu().double() - wanted.double()).abs().max()) / largest
            if not error <= max(_TOLERANCES.get(found.dtype, 0.0), least_tolerance):
                return f"{name}, off by {error:.1e} of its largest value"
    return None


def _passes(
    job: Job, kernels: Kernels[Tensor], given: Call[Tensor], dy: Tensor | None, device: torch.device
) -> Results:
    """Every kernel of a job, on copies. With sync, the other ranks have nothing to add."""
    call = given.replace(**{name: t.to(device, copy=True) for name, t in vars(given).items() if isinstance(t, Tensor)})
    y, size = _unwritten(call.x, device), job.layout.size
    call.total = _unwritten(y, device) if job.writes_total else None
    statistics = torch.empty(statistics_bytes(job), dtype=torch.uint8, device=device)
    bits = torch.empty(size, dtype=torch.uint8, device=device) if job.keeps_bits else None
    if kernels.copies_bias and job.recomputes_activation and call.bias is not None:
        call.bias_copy = _unwritten(call.bias, device)
    alone: Callable[..., None] | None = (lambda *sums: None) if job.sync else None
    kernels.forward(call, y=y, statistics=statistics, bits=bits, updates=call.updates, exchange=alone)
    if call.updates:
        kernels.track(
            call.replace(momentum=None if job.has_counter else 0.5), statistics=statistics, measures=False, updates=True
        )
    results: Results = {
        "y": y,
        "total": call.total,
        "running_mean": call.running_mean,
        "running_var": call.running_var,
        "counter": call.counter,
    }
    if dy is not None:
        dx, dresidual = _unwritten(y, device), _unwritten(y, device) if job.writes_dresidual else None
        parameters = (call.weight, call.bias, call.slope)
        dweight, dbias, dslope = (None if t is None else _unwritten(t, device) for t in parameters)
        call.bias = call.bias if call.bias_copy is None else call.bias_copy
        saved: Saved[Tensor] = Saved._make(saved_by(job, call, statistics, bits))
        gradients: dict[str, Any] = {
            "dx": dx,
            "dweight": dweight,
            "dbias": dbias,
            "dresidual": dresidual,
            "dslope": dslope,
        }
        dtotal = dy.flip(0).to(device) if job.writes_total else None
        kernels.backward(saved, dy.to(device), **gradients, dtotal=dtotal, exchange=alone)
        results |= gradients
        if job.from_running:  # without the parameters' gradients, another kernel serves
            results["dx alone"] = dx = _unwritten(y, device)
            kernels.backward(saved, dy.to(device), dx=dx, dweight=None, dbias=None, dresidual=dresidual, exchange=None)
    return results


def _by_formulas(job: Job, call: Call[Tensor], dy: Tensor | None) -> Results:
    """It sets dy to 0 where rounding could put z on either side of a kink."""
    if dy is not None and job.activation is not None:
        linear = job._replace(activation=None, keeps_bits=False)
        exact = call if job.has_shortcut else call.replace(x=call.x.double())  # the sum is rounded
        z = _passes(linear, _FORMULAS.kernels(linear, 1, backward=False), exact, None, _CPU)["y"]
        assert z is not None
        formula = ACTIVATIONS[job.activation].formula
        below, above = (formula(torch, z + step, job.negative_slope)[1] for step in (-_NEAR_A_KINK, _NEAR_A_KINK))
        dy.masked_fill_((above - below).abs() > 0.1, 0)
    return _passes(job, _FORMULAS.kernels(job, 1, backward=True), call, dy, _CPU)


def _with_numbers(job: Job, layout: Layout) -> Job:
    sets = layout.blocks if job.set_a_row else 2 if job.has_sets else 1
    has_slope = job.activation is not None and ACTIVATIONS[job.activation].has_slope
    return job._replace(layout=layout, eps=1e-2, negative_slope=0.2 * has_slope, sets=sets)


def _call_for(job: Job, values: _Values) -> Call[Tensor]:
    """Arrays are flat. The kernels know the settings from the job, so those of the `Norm` are not read."""
    view, updates = job.layout, job.has_running and not job.from_running
    parameters = job.sets * view.channels
    return Call(
        norm=Norm("batch", job.eps),
        # Without centring, only negative inputs reach an activation's other side.
        x=values(job.dtype, view.size, mean=3 if job.centred else 0.5, spread=2),
        weight=values(job.parameter_dtype, parameters, mean=1, spread=3) if job.has_weight else None,
        bias=values(job.parameter_dtype, parameters) if job.has_bias else None,
        slope=values(job.parameter_dtype, parameters) if job.has_slope else None,
        shortcut=values(job.dtype, view.size) if job.has_shortcut else None,
        residual=values(job.dtype, view.size) if job.has_residual else None,
        mask=values("float32", view.total_rows * view.span) > -0.5 if job.masked else None,
        running_mean=values(job.running_dtype, view.groups, mean=3) if job.has_running else None,
        running_var=values(job.running_dtype, view.groups, mean=2) if job.has_running else None,
        counter=torch.full((), 3, device=_CPU) if job.has_counter else None,
        updates=updates,
        momentum=0.3,
        renorm=(1.2, 0.3) if job.renorm else None,
    )


class NormTrial(NamedTuple):
    job: Job  # unsized
    build: Build
    by_rows: bool
    has_blocks: bool
    backward: bool

    def _layout(self) -> Layout:
        tile, other = self.build.forward, self.build.backward
        if self.by_rows:
            lengths = [each.channels * (each.chunks or 3) for each in (tile, other) if each.chunks or each is tile]
            length = max(min(lengths) - tile.vector, tile.vector)
            rows = (2 * max(tile.positions, other.positions) + 1) * (1 + self.job.has_sets)
            return Layout(blocks=rows, rows=1, groups=1, members=length, span=1)
        members, channels = 3 if tile.grouped else 1, tile.channels * 3 // (2 if tile.channels >= 16 else 1)
        span = 1 if tile.channels_last else 5 * tile.vector
        # Enough splits for two levels of merging. Folded rows come in pairs.
        positions = tile.positions * (2 if tile.one_pass else tile.fan + 1) + 3
        rows, blocks = 2 * positions if tile.folded else positions // span + 1, 1 + self.has_blocks
        return Layout(blocks=blocks, rows=rows, groups=channels // members, members=members, span=span)

    def run(self, device: torch.device, checked: bool) -> str | None:
        job, values = _with_numbers(self.job, self._layout()), _Values(checked)
        call, dy = _call_for(job, values), values(job.dtype, job.layout.size) if self.backward else None
        expected = _by_formulas(job, call, dy) if checked else {}
        kernels = kernels_for(job, self.build, Sharing(programs=1 << 10, tiles_a_reducer=1, tiles_a_writer=2), device)
        return _mismatch(_passes(job, kernels, call, dy, device), expected)


class PointwiseTrial(NamedTuple):
    job: Job  # unsized
    inputs: int
    outputs: int
    products: Products
    wide: bool

    def run(self, device: torch.device, checked: bool) -> str | None:
        rows, values = 1203, _Values(checked)
        job = _with_numbers(self.job, Layout(blocks=1, rows=rows, groups=self.outputs, members=1, span=1))
        x, weight = values(job.dtype, rows, self.inputs, mean=0.5), values(job.dtype, self.outputs, self.inputs)
        # The formulas are those of the norm alone, on the exact convolution.
        alone = job._replace(
            dtype="float64", running_dtype="float64", has_running=False, has_counter=False, keeps_input=True,
            single_uses_running=False, extended=False,
        )  # fmt: skip
        call, dy = _call_for(alone._replace(dtype=job.dtype), values), values(job.dtype, rows, self.outputs)
        expected: dict[str, Any] = {}
        if checked:
            z = x.double() @ weight.double().T
            expected = _by_formulas(alone, call.replace(x=z.flatten()), dy.view(-1))
            dz = expected["dx"].view(rows, -1)  # type: ignore[union-attr]
            expected |= {
                "dx": dz @ weight.double(),
                "dW": dz.T @ x.double(),
                "moments": torch.stack(torch.var_mean(z, 0, correction=0)[::-1]),
            }
        inputs: PointwiseInputs[Any] = PointwiseInputs(*(t.to(device) for t in (x, weight, call.weight, call.bias)))  # type: ignore[union-attr]
        kernels, residual = (
            TritonPointwise(job, self.inputs, self.products, 2, self.wide),
            None if call.residual is None else call.residual.to(device),
        )
        y, dx, dz = (
            _unwritten(call.x, device),
            _unwritten(x, device),
            _unwritten(call.x, device) if job.writes_dresidual else None,
        )
        bits = torch.empty(job.layout.size // 8, dtype=torch.uint8, device=device) if job.keeps_bits else None
        moments = kernels.measure(inputs, kept=(kept := kept_by_pointwise(inputs.weight)))
        kernels.write(inputs, kept=kept, residual=residual, y=y, bits=bits)
        dweight, dgamma, dbeta = kernels.backward(inputs, dy.to(device), bits=bits, kept=kept, dx=dx, dz=dz)
        actual = {
            "y": y,
            "dx": dx,
            "dresidual": dz,
            "dW": dweight,
            "dweight": dgamma,
            "dbias": dbeta,
            "moments": moments,
        }
        return _mismatch(actual, expected, least_tolerance=_TOLERANCES[x.dtype])


class PoolTrial(NamedTuple):
    channels: int
    size: int
    stride: int
    padding: int
    dtype: str
    wide: bool

    def run(self, device: torch.device, checked: bool) -> str | None:
        values, real = _Values(checked), "float64" if self.dtype == "float64" else "float32"
        x, signs, line = (
            values(self.dtype, 2, 7, 9, self.channels),
            values(real, self.channels).sign(),
            values(real, 3, self.channels),
        )
        image = x.double().permute(0, 3, 1, 2)
        places = F.max_pool2d(image * signs[:, None, None], self.size, self.stride, self.padding, return_indices=True)[
            1
        ]
        dwinners = values(self.dtype, 2, *places.shape[2:], self.channels)
        window = Window(2, self.channels, 7, 9, *places.shape[2:], self.size, self.stride, self.padding)  # type: ignore[call-arg]
        kernels, winners, dx = (
            TritonPool(window, self.dtype, self.wide),
            _unwritten(dwinners, device),
            _unwritten(x, device),
        )
        choices = torch.empty(dwinners.shape, dtype=torch.int8, device=device)
        kernels.choose(x.to(device), signs=signs.to(device), winners=winners, choices=choices)
        kernels.spread(x.to(device), line=line.to(device), dwinners=dwinners.to(device), choices=choices, dx=dx)
        if not checked:
            return None
        flat, places, (centre, slope, intercept) = x.double().flatten(1, 2), places.flatten(2).transpose(1, 2), line
        expected: Results = {
            "winners": flat.gather(1, places),
            "dx": ((flat - centre) * slope + intercept).scatter_add(1, places, dwinners.double().flatten(1, 2)),
        }
        return _mismatch({"winners": winners.flatten(1, 2), "dx": dx.flatten(1, 2)}, expected)
