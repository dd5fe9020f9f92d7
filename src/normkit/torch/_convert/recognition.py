"""Finds out whether a module's forward is a layer, RMS or group norm, from what it computes.

The forward runs on a stand-in that has the module's settings and random parameters. It may use only smooth
arithmetic, with no way to branch on a value. Such a function that equals a formula at random points is that formula.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from normkit._core.layout import inverse
from normkit.torch._convert.reach import Reach

_REDUCTIONS = {"mean", "sum", "var", "std", "var_mean", "std_mean", "norm", "vector_norm", "linalg_vector_norm"}
_WHOLE_NORMS = {"normalize", "layer_norm", "rms_norm", "group_norm"}
_ARITHMETIC = {
    *(
        "add",
        "sub",
        "mul",
        "div",
        "truediv",
        "true_divide",
        "neg",
        "addcmul",
        "radd",
        "rsub",
        "rmul",
        "rdiv",
        "rtruediv",
    ),
    *("iadd", "isub", "imul", "itruediv", "pow", "square", "sqrt", "rsqrt", "reciprocal", *_REDUCTIONS, *_WHOLE_NORMS),
}
_REARRANGING = {
    *("to", "type", "type_as", "float", "half", "bfloat16", "double", "contiguous", "clone", "getitem"),
    *(
        "view",
        "view_as",
        "reshape",
        "reshape_as",
        "flatten",
        "unflatten",
        "squeeze",
        "unsqueeze",
        "expand",
        "expand_as",
    ),
    *("permute", "transpose", "movedim", "moveaxis"),
}
_METADATA = {"shape", "size", "ndim", "dim", "numel", "len", "dtype", "device", "is_contiguous", "stride", "is_cuda"}
_SETTING_TYPES = frozenset((type(None), bool, int, float, str, tuple, torch.Size, torch.dtype))
# One for each entry of a probe's first axis. The small ones tell eps.
_SCALES = (100.0, 1.0, 1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-7)
_FAR_ABOVE_EPS = 1e4
_TOLERANCE, _TOLERANCE_IN_16_BITS = 1e-4, 5e-2


class Stored(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype


class Signature(NamedTuple):
    """All of a module that a stand-in has."""

    kind: type[nn.Module]
    forward: object  # as the class may be patched
    settings: tuple[tuple[str, object], ...]
    tensors: tuple[Stored, ...]


class Form(NamedTuple):
    """norm(x) * (factor * (weight + offset)) + bias, with the features on `axes`."""

    axes: range
    groups: int
    spatial: bool  # whether statistics also span all later axes
    centred: bool
    eps: float = 0.0
    weight: str | None = None
    offset: float = 0.0
    factor: float = 1.0
    bias: str | None = None
    steps: tuple[str, ...] = ()  # the arithmetic that computed it, with its numbers and axes


class Refused(Exception):
    """The forward does more than a norm may."""


class Trace(TorchFunctionMode):
    def __init__(self, given: Iterable[Tensor | None]) -> None:
        super().__init__()
        self.known = WeakIdKeyDictionary({tensor: True for tensor in given if tensor is not None})
        self.steps: list[str] = []
        self.numbers: list[float] = []
        self.dtypes: set[torch.dtype] = set()

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        name = getattr(function.__self__, "__name__", "") if function.__name__ == "__get__" else function.__name__
        name, keywords = name.strip("_"), keywords or {}
        operands = (*arguments, *keywords.values())
        if any(isinstance(value, Tensor) and value not in self.known for value in operands):
            raise Refused("a tensor that is not the module's")
        if name in _ARITHMETIC:
            self.steps.append(f"{name}{[value for value in operands if not isinstance(value, Tensor)]}")
            self.numbers += [value for value in operands if isinstance(value, float)]
        elif name not in _REARRANGING and name not in _METADATA:
            raise Refused(name)
        result = function(*arguments, **keywords)
        for tensor in result if type(result) is tuple else [result]:
            if isinstance(tensor, Tensor):
                self.known[tensor] = True
                self.dtypes.add(tensor.dtype)
        return result


def settings_in(state: Mapping[str, object]) -> tuple[tuple[str, object], ...]:
    """A stand-in lacks all other attributes, so a forward that names one must run itself."""
    return tuple([item for item in state.items() if type(item[1]) in _SETTING_TYPES])


def run_stand_in(signature: Signature, tensors: Mapping[str, Tensor | None], x: Tensor) -> tuple[Tensor, Trace]:
    stand_in: Any = object.__new__(signature.kind)
    nn.Module.__init__(stand_in)
    vars(stand_in).update(signature.settings, **tensors)
    before = dict(vars(stand_in))
    with Trace([x, *tensors.values()]) as trace:
        y = signature.kind.forward(stand_in, x)
    unchanged = vars(stand_in).keys() == before.keys() and all(vars(stand_in)[name] is before[name] for name in before)
    if not (unchanged and type(y) is Tensor and y.shape == x.shape):
        raise Refused("its result")
    return y, trace


@contextlib.contextmanager
def apart(saved: Callable[[Tensor], object] = lambda tensor: tensor.detach()) -> Iterator[None]:
    """With gradients, which no checkpoint around the call gets to see."""
    hooks = torch.autograd.graph.saved_tensors_hooks(saved, lambda tensor: tensor)
    with torch.inference_mode(False), torch.enable_grad(), hooks:
        yield


def _by_features(form: Form, x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[: form.axes.start]), math.prod(x.shape[form.axes.start : form.axes.stop]), -1)


def _standardized(form: Form, x: Tensor) -> Tensor:
    """As (before, features, after)."""
    viewed = _by_features(form, x.double())
    grouped = viewed.unflatten(1, (form.groups, -1))
    axes = (2, 3) if form.spatial else (2,)
    centred = grouped - grouped.mean(axes, keepdim=True) if form.centred else grouped
    return (centred * (centred.square().mean(axes, keepdim=True) + form.eps).rsqrt()).flatten(1, 2)


def _formula(form: Form, tensors: Mapping[str, Tensor], x: Tensor) -> Tensor:
    gamma = 1 if form.weight is None else tensors[form.weight].double().reshape(-1, 1) + form.offset
    beta = 0 if form.bias is None else tensors[form.bias].double().reshape(-1, 1)
    return (_standardized(form, x) * (gamma * form.factor) + beta).reshape(x.shape)


def _error(actual: Tensor, wanted: Tensor) -> float:
    """The largest, each entry of the first axis by its own scale."""
    actual, wanted = (torch.atleast_2d(tensor.detach().double()).flatten(1) for tensor in (actual, wanted))
    return float(((actual - wanted).abs().amax(1) / wanted.abs().amax(1).clamp(min=1e-30)).nan_to_num(math.inf).max())


class _Probe:
    def __init__(self, signature: Signature, axes: range, sizes: Sequence[int], order: Sequence[int]) -> None:
        self.signature, self.axes, self.order = signature, axes, order
        self.generator = torch.Generator().manual_seed(0)
        self.shape = [len(_SCALES), *(2 + axis % 2 for axis in range(1, len(order)))]
        self.shape[axes.start : axes.stop] = sizes
        self.tensors = {stored.name: self.random(stored.shape) / 3 + 1 for stored in signature.tensors}

    def random(self, shape: Sequence[int]) -> Tensor:
        return torch.randn(shape, generator=self.generator, dtype=torch.float32, device="cpu")

    def input(self, scales: Sequence[float]) -> Tensor:
        x = self.random(self.shape) + 0.5
        x = x * x.new_tensor(scales).view(-1, *[1] * (x.dim() - 1))
        return x.permute(*self.order).contiguous().permute(inverse(self.order))

    def forms(self) -> Iterator[Form]:
        features = math.prod(self.shape[self.axes.start : self.axes.stop])
        sizes = [value for _, value in self.signature.settings if type(value) is int and value > 0]
        sizes = [size for size in (1, self.shape[self.axes[-1]], *sizes) if features % size == 0]
        for groups in dict.fromkeys([*sizes, *(features // size for size in sizes)]):
            for spatial in (False, True)[: 1 + (self.axes == range(1, 2) and len(self.shape) > 2)]:
                if spatial or groups < features:
                    yield from (Form(self.axes, groups, spatial, centred) for centred in (False, True))

    def with_parameters(self, form: Form, x: Tensor, y: Tensor) -> Form | None:
        """Fits a line to each feature, and finds the tensors that its slopes and intercepts come from."""
        x_hat, y = _standardized(form, x).transpose(0, 1).flatten(1), _by_features(form, y.double())
        y = y.transpose(0, 1).flatten(1)
        around = x_hat - x_hat.mean(1, keepdim=True)
        gamma = (around * y).sum(1) / around.square().sum(1)
        beta = y.mean(1) - gamma * x_hat.mean(1)
        if _error((x_hat * gamma[:, None] + beta[:, None]).flatten(), y.flatten()) > _TOLERANCE:
            return None
        flat = {name: values.flatten() for name, values in self.tensors.items() if values.numel() == len(gamma)}
        bias = next((name for name, values in flat.items() if _error(beta, values) < 10 * _TOLERANCE), None)
        for weight, offset in [(None, 1.0), *itertools.product(flat, (0.0, 1.0))]:
            unit = (torch.zeros_like(gamma) if weight is None else flat[weight]) + offset
            factor = float((gamma * unit).sum() / unit.square().sum())
            if _error(gamma, unit * factor) < 10 * _TOLERANCE:
                return form._replace(weight=weight, offset=offset * bool(weight), factor=factor, bias=bias)
        return None

    def with_eps(self, form: Form) -> Form | None:
        """Confirms the whole formula, and its gradients, at every scale."""
        leaves = {name: values.clone().requires_grad_() for name, values in self.tensors.items()}
        x = self.input(_SCALES).requires_grad_()
        y, trace = run_stand_in(self.signature, leaves, x)
        count = x.numel() // len(_by_features(form, x)) // form.groups if form.spatial else None
        count = count or _by_features(form, x).shape[1] // form.groups
        exact = [number / root for number in (1.0, *trace.numbers) for root in (1, math.sqrt(count))]
        form = form._replace(factor=next((n for n in exact if math.isclose(n, form.factor, rel_tol=1e-5)), form.factor))
        # `normalize` holds the length above its eps, which differs from adding one only for inputs as short as that.
        normalizes = any(step.startswith("normalize") for step in trace.steps)
        numbers = [n * n for n in trace.numbers] if normalizes else [*trace.numbers, 2.0**-23, 0.0]
        choices = [form._replace(eps=eps) for number in numbers for eps in (number / count, number) if 0 <= eps < 1]
        form = min(choices, key=lambda choice: _error(y, _formula(choice, leaves, x)))
        wanted, dy, inputs = _formula(form, leaves, x), self.random(self.shape), [x, *leaves.values()]
        gradients = [torch.autograd.grad(out, inputs, dy.to(out), materialize_grads=True) for out in (y, wanted)]
        errors = [_error(y, wanted), _error(gradients[0][0], gradients[1][0])]
        errors += [_error(a.flatten(), b.flatten()) for a, b in zip(gradients[0][1:], gradients[1][1:], strict=True)]
        return form if max(errors) < _TOLERANCE else None

    def in_own_types(self, form: Form, dtype: torch.dtype) -> Form | None:
        tensors = {stored.name: self.tensors[stored.name].to(stored.dtype) for stored in self.signature.tensors}
        x = self.input([1.0] * len(_SCALES)).to(dtype)
        given = [x.clone(), *(values.clone() for values in tensors.values())]
        y, trace = run_stand_in(self.signature, tensors, x)
        narrow = min(found.itemsize for found in trace.dtypes) == 2
        # Our float64 would have more digits than the module's own.
        loses_digits = dtype == torch.float64 and trace.dtypes != {dtype}
        if loses_digits or not all(map(torch.equal, given, (x, *tensors.values()))):
            return None
        agrees = _error(y, _formula(form, tensors, x)) < (_TOLERANCE_IN_16_BITS if narrow else _TOLERANCE)
        return form._replace(steps=tuple(trace.steps)) if agrees else None


@functools.lru_cache(maxsize=1024)
def _form_on(
    signature: Signature, axes: range, sizes: tuple[int, ...], order: tuple[int, ...], dtype: torch.dtype
) -> Form | None:
    # The forward is anyone's code, on an input that may not suit it.
    with contextlib.suppress(Exception), apart(), torch.autocast("cpu", enabled=False):
        probe = _Probe(signature, axes, sizes, order)
        x = probe.input([_FAR_ABOVE_EPS] * len(_SCALES))
        y = run_stand_in(signature, probe.tensors, x.clone())[0]
        for form in probe.forms():
            if (fitted := probe.with_parameters(form, x, y)) and (whole := probe.with_eps(fitted)):
                return probe.in_own_types(whole, dtype)
    return None


def form_of(signature: Signature, shape: Sequence[int], order: Sequence[int], dtype: torch.dtype) -> Form | None:
    """What the module computes on inputs like this. `order` is that of the axes in memory."""
    rank, counts = len(shape), {math.prod(stored.shape) for stored in signature.tensors}
    choices = [range(start, rank) for start in range(rank - 1, 0, -1)] + [range(a, a + 1) for a in range(1, rank - 1)]
    for axes in choices:
        sizes = tuple(shape[axes.start : axes.stop])
        if math.prod(sizes) in counts if counts else len(axes) == 1:
            form = _form_on(signature, axes, sizes, tuple(order), dtype)
            if form is not None:
                return form
    return None


@functools.cache
def may_be_a_norm(kind: Any) -> bool:
    """Without running it, so that no other module's forward is run on a probe."""
    names = Reach(kind).names
    if not names.isdisjoint(("print", "breakpoint")):
        return False
    takes_a_root = not names.isdisjoint({"sqrt", "rsqrt", "pow", "std", "norm", "vector_norm"})
    return not names.isdisjoint(_WHOLE_NORMS) or (takes_a_root and not names.isdisjoint(_REDUCTIONS))
