"""Lets activation checkpointing repeat a call as it first ran.

The repeat must save the same tensors, so it takes the path of the first run. It must also see the same values,
though by then the running statistics have moved and a `masked` block may have ended.
"""

import functools
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import torch
from torch import nn

from normkit.torch._compat import private
from normkit.torch._run import recomputation

_MOST_RECORDS = 1024  # calls of one layer that can await their backward pass
_KEPT_AFTER_USE = 16  # for a second backward pass through a retained graph
_threads = torch.get_num_threads
may_be_repeated = functools.partial(private.checkpoint_possible, recomputation.hooks_are_only_ours)


@dataclass
class _Answers:
    """What the first run of a checkpoint was told about its surroundings."""

    given: list[Any] = field(default_factory=list)
    repeat: object = None
    unread: Iterator[Any] = field(default_factory=lambda: iter(()))


_answers: "weakref.WeakKeyDictionary[object, _Answers]" = weakref.WeakKeyDictionary()


def as_in_first_run[Value](answer: Value) -> Value:
    """For all that a path depends on, beside the call itself. A repeat gets its first run's answers, in order."""
    hooks = private.saved_tensor_hooks(False)
    run = None if hooks is None else private.checkpoint_run(pack_hook=hooks[0])
    if run is None:
        return answer
    answers = _answers.get(run.checkpoint) or _answers.setdefault(run.checkpoint, _Answers())
    if run.repeat is None:
        answers.given.append(answer)
        return answer
    if answers.repeat is not run.repeat:
        answers.repeat, answers.unread = run.repeat, iter(answers.given)
    return next(answers.unread, answer)


def kernel_threads() -> int:
    """How many threads kernels may use: none where something must see PyTorch's operations."""
    threads = 0 if private.operations_are_watched() else _threads()
    return threads if private.saved_tensor_hooks(False) is None else as_in_first_run(threads)


@dataclass
class _Record[Value]:
    node: int
    region: "weakref.ref[Any] | None"  # a non-reentrant checkpoint's hook; None for a reentrant one
    value: Value
    used: bool = False


class _History:
    def __init__(self) -> None:
        self.records: deque[_Record[Any]] = deque(maxlen=_MOST_RECORDS)
        self.repeat = (-1, -1)
        self.calls_repeated = 0

    def add(self, record: _Record[Any]) -> None:
        records = self.records
        while records and (
            records[0].region() is None if records[0].region else records[0].used and len(records) > _KEPT_AFTER_USE
        ):
            records.popleft()
        records.append(record)

    def find(self, hooked: bool) -> _Record[Any] | None:
        node = private.running_node_number()
        repeat = (private.backward_pass_id(), node)
        self.calls_repeated = self.calls_repeated + 1 if repeat == self.repeat else 0
        self.repeat = repeat
        # A non-reentrant repeat starts from one of the region's last nodes. A reentrant checkpoint
        # is itself a node, made just before its region ran.
        earlier = [r for r in self.records if hooked and r.node <= node and r.region and r.region()]
        if earlier:
            calls = [record for record in earlier if record.region == earlier[-1].region]
        else:
            calls = sorted((r for r in self.records if r.node > node and not r.region), key=lambda r: r.node)
        return calls[self.calls_repeated % len(calls)] if calls else None


_histories: "weakref.WeakKeyDictionary[nn.Module, _History]" = weakref.WeakKeyDictionary()


def remembered[Value](layer: nn.Module, compute: Callable[[], Value]) -> Value:
    """`compute()`, or in a repeat what it gave the first time.

    Each call inside a checkpoint is recorded with autograd's node counter. The repeat happens while a node of
    that checkpoint runs, and the node's number leads back to the record.
    """
    history = _histories.get(layer) or _histories.setdefault(layer, _History())
    (_, hook), repeating = private.saved_tensor_hooks(False) or (None, None), private.backward_pass_id() >= 0
    record = history.find(hook is not None) if repeating else None
    value: Value = compute() if record is None else record.value
    if record is not None:
        record.used = True
    # Checkpoints nest, so a repeat can also be a first run.
    if private.inside_function_forward():
        history.add(_Record(private.next_node_number(), None, value))
    elif isinstance(hook, FunctionType) and (record is None or record.region is None):
        history.add(_Record(private.next_node_number(), weakref.ref(hook), value))
    return value
