"""Keeps a recipe in place of a norm's output, wherever an operator would save that output for backward.

While a block runs, saved-tensor hooks see all that autograd saves. They know a norm's output by its storage. Everything
else goes to the user's hooks, or is kept as autograd would keep it.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor

from normkit.torch._compat import private
from normkit.torch._run.checks import autocasting


class _Saved(Protocol):
    def get(self) -> Tensor: ...


class _Kept:
    """Hooks turn autograd's own test for edits off."""

    def __init__(self, tensor: Tensor) -> None:
        # A parameter's data may be swapped, as by sharding. Any other tensor may lead back to the node that saves it.
        self.tensor = tensor if tensor.is_leaf and tensor.requires_grad else tensor.detach()
        self.version = private.version(tensor)

    def get(self) -> Tensor:
        if private.version(self.tensor) != self.version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"a {self.tensor.dtype} tensor of shape {tuple(self.tensor.shape)}. Use an out-of-place operation"
            )
        return self.tensor


class _Packed:
    """By the user's hooks."""

    def __init__(self, packed: object, unpack: Callable[[Any], Tensor]) -> None:
        self.packed, self.unpack = packed, unpack

    def get(self) -> Tensor:
        return self.unpack(self.packed)


class _Recipe:
    def __init__(self, y: Tensor, x: _Saved, repeat: Callable[[Tensor], Tensor]) -> None:
        self.x, self.repeat, self.dtype, self.version = x, repeat, y.dtype, private.version(y)
        self.consumers = self.waiting = 0
        self.y: Tensor | None = None  # from its first consumer's backward pass to its last one's

    def stands_for(self, tensor: Tensor) -> bool:
        if tensor.dtype is not self.dtype or tensor.is_neg() or private.version(tensor) != self.version:
            return False
        # Edits through `.data` or NumPy leave the version as it is.
        return self.consumers > 0 or private.stop_watching_for_writes(tensor)

    def output(self) -> Tensor:
        y = self.y
        if y is None:
            x, self.waiting = self.x.get(), self.consumers
            with torch.no_grad():
                y = self.repeat(x)
        self.waiting -= 1
        self.y = y if self.waiting > 0 else None
        return y


class _Recomputed:
    """The output, or a view of it."""

    def __init__(self, recipe: _Recipe, view: Tensor) -> None:
        self.recipe, self.place = recipe, (view.shape, view.stride(), view.storage_offset())
        recipe.consumers += 1

    def get(self) -> Tensor:
        return self.recipe.output().as_strided(*self.place)


class Saver:
    def __init__(self, users: tuple[Callable[[Tensor], object], Callable[[Any], Tensor]] | None) -> None:
        self.users = users
        self.recipes: weakref.WeakKeyDictionary[torch.UntypedStorage, _Recipe] = weakref.WeakKeyDictionary()
        self.shared: tuple[Tensor, _Saved] | None = None

    def offer(self, y: Tensor, x: Tensor, repeat: Callable[[Tensor], Tensor]) -> None:
        """From a function's forward pass that is about to save x. `repeat(x)` must give y's bits and strides."""
        saved = self.pack(x)
        self.shared = x, saved
        self.recipes[y.untyped_storage()] = _Recipe(y, saved, repeat)
        private.watch_for_writes(y)

    def recipe_for(self, tensor: Tensor) -> _Recipe | None:
        if not (self.recipes and type(tensor) is Tensor and private.have_storage(tensor) and not tensor.is_nested):
            return None
        recipe = self.recipes.get(tensor.untyped_storage())
        return recipe if recipe is not None and recipe.stands_for(tensor) else None

    def cast(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """As autocast would, if that copy can be recomputed. Its own copy could not be told from an edited one."""
        recipe = self.recipe_for(tensor) if tensor.dtype not in (dtype, torch.float64) else None
        if recipe is None:
            return tensor
        copy, repeat, place = tensor.to(dtype), recipe.repeat, (tensor.shape, tensor.stride(), tensor.storage_offset())
        self.recipes[copy.untyped_storage()] = _Recipe(copy, recipe.x, lambda x: repeat(x).as_strided(*place).to(dtype))
        private.watch_for_writes(copy)
        private.watch_for_writes(tensor)
        return copy

    def pack(self, tensor: Tensor) -> _Saved:
        if self.shared is not None and self.shared[0] is tensor:
            (_, saved), self.shared = self.shared, None
            return saved
        if (recipe := self.recipe_for(tensor)) is not None:
            return _Recomputed(recipe, tensor)
        return _Kept(tensor) if self.users is None else _Packed(self.users[0](tensor), self.users[1])


def _unpack(saved: _Saved) -> Tensor:
    return saved.get()


class _Active(threading.local):
    saver: Saver | None = None


active = _Active()


def saver_in_charge() -> Saver | None:
    """None inside other hooks, such as a checkpoint's."""
    hooks = private.saved_tensor_hooks(False)
    return active.saver if hooks is not None and hooks[1] is _unpack else None


def with_cast(forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Runs a layer whose input autocast narrows, and which saves that copy."""
    saver = saver_in_charge()
    if saver is not None and type(x) is Tensor and autocasting(x):
        x = saver.cast(x, torch.get_autocast_dtype(x.device.type))
    return forward(x)


def hooks_are_only_ours() -> bool:
    saver = saver_in_charge()
    return saver is not None and saver.users is None


def would_gain() -> bool:
    """A checkpoint saves nothing, and must see the same tensors in both runs. `torch.func` refuses hooks."""
    if active.saver is not None or not torch.is_grad_enabled() or private.operations_are_watched():
        return False
    hooks = private.saved_tensor_hooks(False)
    return private.sees_hooks() and (hooks is None or private.checkpoint_run(pack_hook=hooks[0]) is None)


@contextlib.contextmanager
def recomputing() -> Iterator[None]:
    active.saver = saver = Saver(private.saved_tensor_hooks(False))
    try:
        with torch.autograd.graph.saved_tensors_hooks(saver.pack, _unpack):
            yield
    finally:
        for storage in list(saver.recipes):
            storage.data_ptr()  # which ends the watch for writes
        # Each saved tensor holds the hooks, and so the saver.
        saver.recipes.clear()
        active.saver = saver.shared = None
