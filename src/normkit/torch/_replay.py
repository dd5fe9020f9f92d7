"""Lets activation checkpointing repeat a layer's call with what the first run used.

By the time of the repeat, the running statistics have moved and a `masked` block may have ended.
Each call made inside a checkpoint is recorded with autograd's node counter. The repeat happens while
a node of that checkpoint runs, and the node's number leads back to the record.
"""

import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType
from typing import Any, Generic, TypeVar

from torch import nn

from normkit import _private

Value = TypeVar("Value")

_MOST_RECORDS = 1024  # calls of one layer that can await their backward pass
_KEPT_AFTER_USE = 16  # for a second backward pass through a retained graph


@dataclass
class _Record(Generic[Value]):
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
        node = _private.running_node_number()
        repeat = (_private.backward_pass_id(), node)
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


def remembered(layer: nn.Module, compute: Callable[[], Value]) -> Value:
    """`compute()`, or in a repeat what it gave the first time."""
    history = _histories.get(layer) or _histories.setdefault(layer, _History())
    hook, repeating = _private.unpack_hook(), _private.backward_pass_id() >= 0
    record = history.find(hook is not None) if repeating else None
    value: Value = compute() if record is None else record.value
    if record is not None:
        record.used = True
    # Checkpoints nest, so a repeat can also be a first run.
    if _private.inside_function_forward():
        history.add(_Record(_private.next_node_number(), None, value))
    elif isinstance(hook, FunctionType) and (record is None or record.region is None):
        history.add(_Record(_private.next_node_number(), weakref.ref(hook), value))
    return value
