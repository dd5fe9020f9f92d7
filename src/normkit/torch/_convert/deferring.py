"""Steps that have not run yet, and all that makes them run.

Deferring only changes when a step runs. So meanwhile, only code that can neither change its input nor see its
state may run. Everything else first runs all deferred steps, in their order.
"""

import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from normkit.torch._compat import private
from normkit.torch._convert import inert, liveness
from normkit.torch._convert.conversion import Value
from normkit.torch._modules import stock
from normkit.torch._modules.calls import family_of
from normkit.torch._modules.stock import Following
from normkit.torch._run.checkpointing import as_in_first_run, may_be_repeated
from normkit.torch._run.checks import check_call

type Run = Callable[[Any, Tensor, Following], Tensor]  # (owner, x, what is fused with it)

_is_compiling = torch.compiler.is_compiling


class Deferred(Following):
    """A norm, with what follows it so far; or else a convolution, or a sum, that a norm may follow."""

    result: Value = None
    takes_more = False  # also modulation and PReLU
    like: tuple[Any, ...] | None = None  # the `Spec` of its output, where that is known and not x's
    convolution: nn.Conv2d | None = None  # before the norm, and not run either: x is its input
    sum: "Deferred | None" = None  # before the norm, and not run either: x and the shortcut are its terms
    # Of a sum: how many more times the code may read it, other than to add it to something; and the norm that took it.
    readers = 1
    norm: "Deferred | None" = None

    def __init__(self, owner: Any, run: Run, x: Value, is_open: bool) -> None:
        self.owner, self.run, self.x = owner, run, x
        self.is_open = is_open  # whether what follows may still be fused


def run_sum(owner: None, x: Tensor, following: Following) -> Tensor:
    return operator.add(x, following.shortcut)


def is_deferred_sum(value: Value) -> bool:
    return type(value) is Deferred and value.owner is None and value.result is None


def _updated_by(module: Any) -> list[Tensor]:
    if not (isinstance(module, private.TrackingBase) and module.training):
        return []
    updated = module.running_mean, module.running_var, getattr(module, "num_batches_tracked", None)
    return [t for t in updated if t is not None]


def _read_by(module: nn.Module | None, *inputs: Value) -> list[Tensor]:
    return [t for t in (*inputs, *(() if module is None else private.named_tensors(module).values())) if t is not None]


def _overlap(written: list[Tensor], read: list[Tensor]) -> bool:
    if _is_compiling():
        return any([a is b for a in written for b in read])  # noqa: C419
    if not written:
        return False
    storages = map(Tensor.untyped_storage, written), map(Tensor.untyped_storage, read)
    return not private.have_storage(*written, *read) or not set(storages[0]).isdisjoint(storages[1])


def _call(function: Value, /, *arguments: Value, **keywords: Value) -> Value:
    return function(*arguments, **keywords)


def _was_plain_call(module: nn.Module) -> bool:
    """Hooks may come or go before a checkpoint's repeat, as a FLOP counter's do."""
    return as_in_first_run(private.is_plain_call(module))


class Deferring:
    unknown_iterables = 0
    # What `survey` replaces, to run nothing.
    is_tensor = staticmethod(stock.is_ordinary)
    is_plain_call = staticmethod(private.is_plain_call)

    def __init__(self, owner: nn.Module, defers: bool = True, eager: bool = True) -> None:
        self.owner = owner  # the module whose code is running
        self.defers = defers
        self.eager = eager  # the compiler does better with sums and modulation left as they are
        self.replays = eager  # the blocks that it enters
        self.deferred: list[Deferred] = []
        self.opaque: Callable[..., Value] = operator.call if eager else _call  # runs what nothing is known of
        if eager and may_be_repeated():
            self.is_plain_call = _was_plain_call

    def defer(self, owner: nn.Module | None, run: Run, x: Value, is_open: bool = False) -> Deferred:
        deferred = Deferred(owner, run, x, is_open)
        self.deferred.append(deferred)
        return deferred

    def release(self, deferred: Deferred) -> Value:
        self.deferred = [] if len(self.deferred) == 1 else [other for other in self.deferred if other is not deferred]
        deferred.x, deferred.is_open = None, False
        if deferred.result is not None:
            deferred.forget()
        return deferred.result

    def compute(self, deferred: Deferred) -> Value:
        if deferred.norm is not None:
            self.value(deferred.norm)
            return deferred.result
        x = deferred.x
        self.release(deferred)
        deferred.result = self.opaque(deferred.run, deferred.owner, x, deferred)
        if deferred.sum is not None:
            deferred.sum.result, deferred.sum.norm, deferred.sum = deferred.total(), None, None
        deferred.forget()
        return deferred.result

    def make_way(self, module: nn.Module, *inputs: Value) -> None:
        """Runs the deferred steps, unless the module can be run before them with no effect on either."""
        updated = _updated_by(module)
        for earlier in self.deferred:
            owner = earlier.owner
            if (
                not self.is_tensor(inputs[0])
                or owner is module
                or (updated and _overlap(updated, _read_by(owner, earlier.x, *earlier.tensors())))
                or _overlap(_updated_by(owner), _read_by(module, *inputs))
                or (updated and not self.will_run(earlier))
            ):
                return self.flush()

    def will_run(self, deferred: Deferred) -> bool:
        """An error must come before a later norm has changed its state. May raise that error."""
        family = None if deferred.owner is None else family_of(deferred.owner)
        if family is not None and deferred.convolution is None and not _is_compiling():
            check_call(family.describe(deferred.owner, deferred.x, None, 0.0))
        return family is not None or deferred.owner is None

    def can_read(self, value: Value) -> bool:
        """Whether arithmetic on it runs no unknown code, and sees nothing that a deferred norm will change."""
        if type(value) is int or type(value) is float:
            return True
        if not (self.is_tensor(value) or type(value) is nn.Parameter):
            return False
        # A buffer is no result of other operators, so it requires no gradient.
        return value.requires_grad or not any([_overlap(_updated_by(d.owner), [value]) for d in self.deferred])  # noqa: C419

    def finish_after_error(self) -> None:
        """PyTorch would have updated the deferred norms' statistics before it came to the error."""
        with torch.no_grad(), contextlib.suppress(Exception):
            self.flush()

    # What rewritten code calls

    def flush(self) -> None:
        while self.deferred:
            self.compute(self.deferred[0])

    def unknown(self) -> None:
        """Code follows that the scope does not see."""
        self.flush()

    def value(self, value: Value) -> Value:
        if type(value) is not Deferred:
            return value
        return self.compute(value) if value.result is None else value.result

    def settle(self, value: Value) -> Value:
        if self.deferred:
            self.flush()
        return self.value(value) if type(value) is Deferred else value

    def shared(self, value: Value) -> Value:
        """Of a variable that is read again. Nothing is fused after a sum, so it can stay deferred."""
        return value if type(value) is not Deferred or is_deferred_sum(value) else self.value(value)

    def held(self, value: Value, readers: int) -> Value:
        """As it is put into a variable."""
        if type(value) is Deferred:
            value.readers += readers - 1
        return value

    def attribute(self, owner: Value, name: str) -> Value:
        if type(owner) is Deferred:
            owner = (
                owner.x
                if is_deferred_sum(owner) and owner.norm is None and name in liveness.METADATA
                else self.value(owner)
            )
        if self.deferred and not inert.is_stored(owner, name):
            self.flush()
        return getattr(owner, name)

    def callee(self, method: Value) -> Value:
        """Of `super()` or of an autograd function, looked up without the scope."""
        return method

    def item(self, owner: Value, index: Value) -> Value:
        if self.deferred and not inert.only_indexes(owner, index):
            self.flush()
        return owner[index]

    def scalar(self, value: Value) -> Value:
        if self.deferred and not inert.is_scalar(value):
            self.flush()
        return value

    def container(self, value: Value) -> Value:
        if self.deferred and not inert.is_container(value):
            self.flush()
        return value

    slice = staticmethod(slice)

    def start_loop(self) -> int:
        self.flush()
        return self.unknown_iterables

    def iterated(self, part: Value) -> Value:
        self.unknown_iterables += not inert.iterates_plainly(part)
        return part

    def each(self, start: int, items: Iterable[Value]) -> Iterable[Value]:
        return items if start == self.unknown_iterables else self._flushing(items)

    def _flushing(self, items: Iterable[Value]) -> Iterator[Value]:
        for item in items:
            yield item
            self.flush()

    def start_block(self) -> bool:
        self.flush()
        return self.defers

    def context(self, make: Value) -> Value:
        """Where an error can be swallowed, each step runs at its own place, so that it fails there."""
        self.defers = self.defers and inert.is_plain_context(make)
        return make

    def end_block(self, deferred_before: bool) -> None:
        self.defers = deferred_before
