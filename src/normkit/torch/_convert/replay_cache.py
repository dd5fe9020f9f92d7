"""A block's replays, by shape and mode: when one is recorded, taken or dropped."""

import torch
from torch import Tensor, nn

from normkit.torch._convert.conversion import NOT_REPLAYED, Value, Version
from normkit.torch._convert.recording import Recorder, can_start_from
from normkit.torch._convert.replay import Replay
from normkit.torch._convert.scope import Scope
from normkit.torch._modules import decisions
from normkit.torch._run import recomputation

_MOST_SHAPES = 64
_LONGEST_WAIT = 255  # calls, before a block that had no replay is recorded again
_grad_enabled, _threads, _active = torch.is_grad_enabled, torch.get_num_threads, recomputation.active


class Replays:
    """Of one block. A shape is recorded when it comes for the second time."""

    def __init__(self) -> None:
        self.known: dict[tuple[object, ...], Replay | int] = {}  # or how many calls to wait
        self.wait = 0  # after a change, which may keep coming

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Replays, ()

    def run(self, module: nn.Module, version: Version, x: Value, outer: Scope | None = None) -> Value:
        """`NOT_REPLAYED` where a scope must run the block.

        With an `outer` scope, x may be the one norm that it has deferred, and the result may be deferred too.
        """
        if not decisions.are_repeatable():
            return NOT_REPLAYED
        kind = type(x)
        like = x if kind is Tensor else x.x
        modes = module.training, _grad_enabled(), _threads(), _active.saver is None, outer is None
        key = (id(module), like.numel(), kind, modes)  # a copy of the module's attributes shares these replays
        found = self.known.get(key, 1)
        if isinstance(found, Replay):
            if not found.is_stale and found.guards.hold():
                x = x if kind is Tensor or outer is None else outer.compute(x)
                if found.matches(x):
                    return found.run(x) if found.ending is None else found.ending(outer, *found.run(x))
            self.known[key], self.wait = self.wait, min(2 * self.wait + 1, _LONGEST_WAIT)
            self.drop_outdated(module)
        elif found > 0:
            if len(self.known) >= _MOST_SHAPES:
                self.known.clear()
            self.known[key] = found - 1
        else:
            self.known[key] = _LONGEST_WAIT
            if can_start_from(like):
                return self.record(key, module, version, x, outer)
        return NOT_REPLAYED

    def drop_outdated(self, module: nn.Module) -> None:
        """Replays for other shapes and modes would keep replaced submodules alive."""
        present = set(map(id, module.modules()))
        for key, found in list(self.known.items()):
            if isinstance(found, Replay) and not present.issuperset(map(id, found.guards.modules())):
                self.known.pop(key, None)

    def record(
        self, key: tuple[object, ...], module: nn.Module, version: Version, x: Value, outer: Scope | None
    ) -> Value:
        self.drop_outdated(module)
        recorder = Recorder(module, x)
        if outer is not None:
            outer.deferred = []
        recorder.guards.on_call(module)
        try:
            result = recorder.enter(module, version, x, (), {})
            result = recorder.settle(result) if outer is None or not recorder.deferred else result
        except Exception:
            recorder.finish_after_error()
            raise
        if (replay := recorder.finished(result)) is not None:
            self.known[key] = replay
        if outer is not None:
            outer.deferred = recorder.deferred
        return result
