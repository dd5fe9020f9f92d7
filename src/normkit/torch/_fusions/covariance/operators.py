"""The step as registered operators, for the compiler."""

from typing import Any

import torch
from torch import Tensor

from normkit.torch._compat import private
from normkit.torch._fusions import site as rules
from normkit.torch._fusions.buffers import (
    dense,
    empty,
    has_kernels,
    operator,
    placeholder,
)
from normkit.torch._fusions.covariance.step import Settings, Step, weight_strides
from normkit.torch._fusions.site import Site
from normkit.torch._modules import calls, half
from normkit.torch._run import compiled
from normkit.torch._run.checks import real_dtype
from normkit.torch._run.spec import Spec


def in_graph(site: Site, x: Tensor, weight: Tensor, residual: Tensor | None, output: Spec) -> Tensor | None:
    (activation, negative_slope, _), layer, threads = site.activation, site.layer, compiled.kernel_threads(x.device)
    settings = (float(layer.eps), activation, float(negative_slope), residual is not None, threads)
    sizes = [private.usual_size(size) for size in (*x.shape, output.shape[1])]
    if not _has_kernels(x.device, x.dtype, activation, residual is not None, *sizes):
        return None
    gamma, beta = [parameter.to(real_dtype(x.dtype)) for parameter in (layer.weight, layer.bias)]
    statistics, *kept = _measure([t.detach() for t in (x, weight, gamma, beta)], *settings)

    def write() -> Tensor:
        return _write(x, weight, gamma, beta, residual, kept, *settings)[0]

    y = compiled.recomputed(write) if residual is None and calls.RECOMPUTED in layer.__dict__ else write()
    compiled.track(call := rules.call_at(site, y), statistics)
    half.publish(layer, call)
    return y


@private.constant_when_compiled
def _has_kernels(device: torch.device, dtype: torch.dtype, activation: str | None, added: bool, *sizes: int) -> bool:
    x, settings = torch.empty((), dtype=dtype, device=device), Settings(1.0, activation, 0.5, added, threads=1)
    return has_kernels(Step(x.expand(sizes[:4]), outputs=sizes[4], settings=settings))


_SETTINGS = "float eps, str? activation, float negative_slope, bool added, int threads"


@operator("measure_covariance", f"Tensor[] given, {_SETTINGS}")
def _measure(given: list[Tensor], *settings: Any) -> list[Tensor]:
    step = Step(given[0], len(given[1]), Settings(*settings))
    statistics, kept = step.measure(step.readable(*given))
    return [statistics.clone(), *kept]


@_measure.register_fake
def _(given: list[Tensor], *settings: Any) -> list[Tensor]:
    weight = given[1]
    kept = Step(given[0], weight.shape[0], Settings(*settings)).backend.kept_by_pointwise(weight)
    return [weight.new_empty(2 * 8 * weight.shape[0], dtype=torch.uint8), *kept]


@operator(
    "covariance", f"Tensor x, Tensor weight, Tensor gamma, Tensor beta, Tensor? residual, Tensor[] kept, {_SETTINGS}"
)
def _write(
    x: Tensor, weight: Tensor, gamma: Tensor, beta: Tensor, residual: Any, kept: Any, *settings: Any
) -> list[Tensor]:
    step = Step(x, len(weight), Settings(*settings))
    bits = step.write(step.readable(x, weight, gamma, beta), list(map(dense, kept)), residual, y := empty(step.wide))
    return [y, y.new_empty(0, dtype=torch.uint8) if bits is None else bits]


@_write.register_fake
def _(x: Tensor, weight: Tensor, gamma: Tensor, beta: Tensor, residual: Any, kept: Any, *settings: Any) -> list[Tensor]:
    step = Step(x, weight.shape[0], Settings(*settings))
    return [placeholder(step.wide), x.new_empty(step.bit_bytes, dtype=torch.uint8)]


@operator("covariance_backward", f"Tensor dy, Tensor[] given, Tensor bits, Tensor[] kept, {_SETTINGS}")
def _backward(dy: Tensor, given: list[Tensor], bits: Tensor, kept: list[Tensor], *settings: Any) -> list[Tensor]:
    step = Step(given[0], len(given[1]), Settings(*settings))
    found = step.by_kernels(dy, given, dense(bits) if step.bit_bytes else None, list(map(dense, kept)), wants_dx=True)
    return [gradient for gradient in found if gradient is not None]


@_backward.register_fake
def _(dy: Tensor, given: list[Tensor], bits: Tensor, kept: list[Tensor], *settings: Any) -> list[Tensor]:
    x, weight, gamma, beta = given
    step = Step(x, weight.shape[0], Settings(*settings))
    dweight, dz = (
        weight.new_empty_strided(weight.shape, weight_strides(weight)),
        [step.wide] * step.job.writes_dresidual,
    )
    return [
        placeholder(step.narrow),
        dweight,
        gamma.new_empty(gamma.shape),
        beta.new_empty(beta.shape),
        *map(placeholder, dz),
    ]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    given, kept, ctx.settings = inputs[:4], inputs[5], inputs[6:]
    ctx.save_for_backward(output[1], *given, *kept)
    ctx.mark_non_differentiable(output[1])


def _differentiate(ctx: Any, gradients: list[Tensor]) -> tuple[Any, ...]:
    dy, (bits, *saved) = gradients[0], ctx.saved_tensors
    *found, dresidual = [*_backward(dy, saved[:4], bits, saved[4:], *ctx.settings), dy][:5]
    return (
        *found,
        dresidual if Settings(*ctx.settings).added else None,
        [None] * len(saved[4:]),
        *[None] * len(ctx.settings),
    )


_write.register_autograd(_differentiate, setup_context=_save)
