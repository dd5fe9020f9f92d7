"""Norms of other libraries' classes: those that `recognition` finds, and those that users register."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from normkit._core import cache
from normkit._core.activations import DEFAULT_SLOPE
from normkit._core.call import Call
from normkit._core.layout import dense_strides, same_memory_order
from normkit._core.settings import Norm
from normkit.torch._compat import language, private
from normkit.torch._convert import recognition
from normkit.torch._convert.guards import Guards
from normkit.torch._convert.reach import Reach
from normkit.torch._convert.recognition import Form, Signature, Stored
from normkit.torch._modules import stock, strides
from normkit.torch._modules.stock import Following
from normkit.torch._run import modulation
from normkit.torch._run.backends import backend_for
from normkit.torch._run.checkpointing import kernel_threads
from normkit.torch._run.checks import DTYPE_NAMES, real_dtype
from normkit.torch._run.dispatch import normalize
from normkit.torch._run.spec import Spec, spec_of
from normkit.torch._run.views import as_no_view

REGISTERED: dict[type, Callable[..., Tensor]] = {}
_MOST_TENSORS = 2
_GUESSED_WIDTH = 16


def register_norm[Function: Callable[..., Tensor]](kind: type[nn.Module]) -> Callable[[Function], Function]:
    """A decorator for `function(module, x, **fused)`, which `convert` then runs in place of this class's forward.

    It must compute the same through `normkit.torch.functional`, passing `fused` on, and keep x's shape and type.
    """
    if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
        raise TypeError(
            f"register_norm takes a subclass of torch.nn.Module, as in @register_norm(MyNorm); got {kind!r}"
        )

    def register(function: Function) -> Function:
        REGISTERED[kind] = function
        return function

    return register


def _signature(module: nn.Module, tensors: dict[str, Any]) -> Signature:
    absent = tuple([(name, None) for name, tensor in tensors.items() if tensor is None])
    stored = tuple([Stored(name, tuple(t.shape), t.dtype) for name, t in tensors.items() if t is not None])
    kind = type(module)
    return Signature(kind, kind.forward, recognition.settings_in(module.__dict__) + absent, stored)


def _usual_form(module: nn.Module) -> tuple[Form, int] | None:
    """On the usual shapes of input, with the number of their axes. Each real one is confirmed again."""
    kind: type = type(module)
    if next(module.children(), None) is not None or not recognition.may_be_a_norm(kind):
        return None
    tensors, dtype = private.named_tensors(module), torch.float32
    present = [tensor for tensor in tensors.values() if tensor is not None]
    if len(present) > _MOST_TENSORS or any(map(nn.parameter.is_lazy, present)):
        return None
    # In float32, as each real call is confirmed in its own types.
    signature = _signature(module, tensors)
    signature = signature._replace(tensors=tuple(stored._replace(dtype=dtype) for stored in signature.tensors))
    given = [value if isinstance(value, tuple) else (value,) for _, value in signature.settings]
    sizes = [sizes for sizes in given if sizes and all(type(size) is int and 1 < size <= 1 << 16 for size in sizes)]
    features = [*{(t.numel(),) for t in present}, *(tuple(t.shape) for t in present)] or [*sizes, (_GUESSED_WIDTH,)]
    shapes = [(2, 3, *sizes) for sizes in features]
    shapes += [(2, math.prod(sizes), *[3] * extra) for sizes in features for extra in (2, 3, 1, 0)]
    with contextlib.suppress(TypeError):  # a setting that cannot be hashed
        for shape in shapes:
            if (form := recognition.form_of(signature, shape, range(len(shape)), dtype)) is not None:
                return form, len(shape)
    return None


def is_recognised(module: nn.Module) -> bool:
    return type(module) in REGISTERED or _usual_form(module) is not None


def _is_direct(form: Form, rank: int) -> bool:
    return form.spatial or (form.groups == 1 and form.axes.stop == rank)


def traits(module: nn.Module) -> dict[str, bool]:
    """Those that a `Route` is likely to have."""
    found = _usual_form(module)
    is_direct = found is not None and _is_direct(*found)
    return {"is_direct": is_direct, "takes_sums": is_direct and found is not None and not found[0].spatial}


class Route(NamedTuple):
    """How to give, for inputs of one shape and type, what the module's own forward gave."""

    form: Form
    output: Spec
    order: tuple[int, ...]  # of the output's axes in memory
    saves_x: bool
    saves_weight: bool
    is_open: bool  # whether anything can be fused with it
    is_direct: bool  # one call on x as it is
    keeps_layout: bool  # the output has x's type and strides
    guards: Guards  # on what its forward reads outside the module

    @property
    def takes_sums(self) -> bool:
        return self.is_direct and self.keeps_layout and not self.form.spatial

    def run(self, module: nn.Module, x: Tensor, following: Following) -> Tensor:
        form, output, given = self.form, self.output, x
        if x.dtype is not output.dtype and x.itemsize <= output.dtype.itemsize:
            x = x.to(torch.promote_types(x.dtype, output.dtype))
        if x.stride() != output.strides and not same_memory_order(x.shape, x.stride(), output.strides):
            x = strides.arranged(x, strides.Arrangement(self.order, output.strides, stable=True))
        route = self if x is given else self._replace(saves_x=True)
        last = form.axes.stop == x.dim()
        if self.is_direct:
            y = route.at_once(module, x, following)
        elif form.groups == 1 and not last and self.order[-1] == form.axes.start:
            y = route.with_features_last(module, x, following)
        else:
            y = route.in_two_steps(module, x, following)
        y = y if y.dtype is output.dtype else y.to(output.dtype)
        if y.stride() != output.strides:
            same_order = same_memory_order(y.shape, y.stride(), output.strides)
            y = y.as_strided(y.shape, output.strides) if same_order else output.restored(y)
        return as_no_view(y)

    def parameters(self, module: nn.Module, x: Tensor, shape: tuple[int, ...]) -> tuple[Tensor | None, Tensor | None]:
        form, real, tensors = self.form, real_dtype(x.dtype), private.named_tensors(module)
        gamma, beta = tensors.get(form.weight), tensors.get(form.bias)  # type: ignore[arg-type]
        if gamma is None and form.factor != 1:
            gamma = x.new_full(shape, form.factor, dtype=real)
        elif gamma is not None and (form.offset or form.factor != 1):
            gamma = gamma.to(real) + form.offset
            gamma = gamma if form.factor == 1 else gamma * form.factor
        return _fitted(gamma, x, shape), _fitted(beta, x, shape)

    def finish(self, call: Call[Tensor], following: Following) -> Tensor:
        following.attach(call)
        if torch.is_grad_enabled():
            is_computed = self.form.offset != 0 or self.form.factor != 1
            stock.unshare(call, self.saves_x, self.saves_weight or is_computed, saves_bias=False)
        return normalize(call)

    def at_once(self, module: nn.Module, x: Tensor, following: Following, axes: range | None = None) -> Tensor:
        form, (activation, slope, _) = self.form, following.activation
        shape = tuple(x.shape[(axes or form.axes).start : (axes or form.axes).stop])
        if form.spatial:
            norm = Norm("group", form.eps, activation, slope, groups=form.groups, centred=form.centred)
        else:
            norm = Norm("layer" if form.centred else "rms", form.eps, activation, slope, shape=shape)
        return self.finish(Call(norm, x, *self.parameters(module, x, shape)), following)

    def with_features_last(self, module: nn.Module, x: Tensor, following: Following) -> Tensor:
        axis = self.form.axes.start
        moved = following.viewed(lambda residual: residual.movedim(axis, -1))
        return self.at_once(module, x.movedim(axis, -1), moved, range(x.dim() - 1, x.dim())).movedim(-1, axis)

    def in_two_steps(self, module: nn.Module, x: Tensor, following: Following) -> Tensor:
        """Gamma runs along another axis than kernels can give it, so it is applied on its own."""
        form = self.form
        view = (math.prod(x.shape[: form.axes.start]), math.prod(x.shape[form.axes.start : form.axes.stop]), -1)
        grouped = x.reshape(view).reshape(view[0] * form.groups, view[1] // form.groups, -1).transpose(1, 2)
        if grouped.shape[1] == 1:
            norm = Norm("layer" if form.centred else "rms", form.eps, shape=(grouped.shape[2],))
        else:
            norm = Norm("instance", form.eps, centred=form.centred)
        z = self.finish(Call(norm, grouped), Following()).transpose(1, 2).reshape(view)
        call = modulation.scaling(z, following.activation.name, following.activation.negative_slope)
        call.weight, call.bias = self.parameters(module, x, view[1:2])
        if call.weight is not None or call.bias is not None or call.norm.activation or following.residual is not None:
            z = self._replace(saves_x=True).finish(call, following.viewed(lambda residual: residual.reshape(view)))
        return z.reshape(x.shape)


def _fitted(parameter: Tensor | None, x: Tensor, shape: tuple[int, ...]) -> Tensor | None:
    if parameter is not None and parameter.dtype is not x.dtype:
        parameter = parameter.to(real_dtype(x.dtype))
    return parameter if parameter is None or parameter.shape == shape else parameter.reshape(shape)


def _order_of(x: Tensor) -> tuple[int, ...]:
    """Axes of size 1 keep their place."""
    moving = sorted([axis for axis in range(x.dim()) if x.shape[axis] > 1], key=lambda axis: -x.stride()[axis])
    return tuple([axis if x.shape[axis] == 1 else moving.pop(0) for axis in range(x.dim())])


def _find_route(module: nn.Module, tensors: dict[str, Any], x: Tensor) -> Route | None:
    """Runs the module's own forward on x once, to see its path, its output and what it saves."""
    present = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    if x.dim() < 2 or x.numel() == 0 or not private.have_storage(x, *present.values()):
        return None
    if any(tensor.dtype not in DTYPE_NAMES or tensor.device != x.device for tensor in (x, *present.values())):
        return None
    signature, learns, saved = _signature(module, tensors), torch.is_grad_enabled(), set()
    form = recognition.form_of(signature, x.shape, _order_of(x), x.dtype)
    if form is None or math.prod(x.shape[form.axes.start : None if form.spatial else form.axes.stop]) == form.groups:
        return None
    reach, unseen = Reach(type(module)), vars(module).keys() - dict(signature.settings).keys() - {"forward"}
    if next(module.children(), None) is not None or not unseen.isdisjoint(reach.names | reach.strings):
        return None
    watching = recognition.apart(lambda tensor: saved.add(tensor.untyped_storage()))
    try:
        with watching if learns else contextlib.nullcontext():
            y, trace = recognition.run_stand_in(signature, present, x)
    except Exception:
        return None  # the module's own forward will say what is wrong
    if not reach.guards.hold():
        return None  # it has an effect beside its result
    order = _order_of(y)
    if tuple(trace.steps) != form.steps or not same_memory_order(y.shape, y.stride(), dense_strides(y.shape, order)):
        return None
    is_direct = _is_direct(form, x.dim())
    if not (is_direct or y.is_contiguous() or (form.groups == 1 and order[-1] == form.axes.start)):
        return None
    is_stable = y.stride() == dense_strides(y.shape, order) and (y.is_contiguous() or 1 not in y.shape[1:])
    return Route(
        form=form,
        output=spec_of(y),
        order=order,
        saves_x=x.untyped_storage() in saved,
        saves_weight=form.weight is None or present[form.weight].untyped_storage() in saved,
        is_open=is_stable and y.itemsize >= x.itemsize,
        is_direct=is_direct,
        keeps_layout=spec_of(y) == spec_of(x),
        guards=reach.guards,
    )


def route_for(module: nn.Module, x: Tensor) -> Route | None:
    """None where the module's own forward must run."""
    if torch.compiler.is_compiling() or not kernel_threads():
        return None
    tensors, device = private.named_tensors(module), x.device
    key: Any = (
        type(module).forward,
        recognition.settings_in(module.__dict__),
        (*module.__dict__, *module.__dict__.get(private.CHILDREN, ())),
        *[t if t is None else (type(t), t.shape, t.dtype, t.device, t.requires_grad) for t in tensors.values()],
        *(x.shape, x.stride(), x.dtype, device, x.requires_grad, torch.is_grad_enabled(), type(module)),
        not x.is_meta and torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
    )
    try:
        if (route := cache.plans[key]) is None or route.guards.hold():
            return route
    except TypeError:  # a setting that cannot be hashed
        return None
    except KeyError:
        pass
    cache.remember(key, route := _find_route(module, tensors, x) if backend_for(device) else None)
    return route


@functools.lru_cache(maxsize=1024)
def _defaults_after_input(forward: Callable[..., object]) -> dict[str, object]:
    """Reading a signature takes longer than a small norm."""
    return {name: parameter.default for name, parameter in [*language.signature_of(forward).parameters.items()][2:]}


def are_defaults(module: nn.Module, others: list[object], keywords: dict[str, object]) -> bool:
    """Of the arguments after the input."""
    defaults = _defaults_after_input(type(module).forward)
    given = dict(zip(defaults, others, strict=False)) | keywords
    return len(others) <= len(defaults) and all(name in defaults and given[name] is defaults[name] for name in given)


def run_registered(module: nn.Module, x: Tensor, following: Following) -> Tensor:
    (activation, slope, _), residual = following.activation, following.residual
    fused = {"activation": activation, "residual": residual} | (
        {} if slope == DEFAULT_SLOPE else {"negative_slope": slope}
    )
    if torch.is_grad_enabled() and residual is not None and activation is not None:
        fused["residual"] = residual.clone()  # which the program may overwrite
    return REGISTERED[type(module)](module, x, **{name: value for name, value in fused.items() if value is not None})
