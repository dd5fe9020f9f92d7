"""What a back end offers, and what happens when it cannot.

A back end checks nothing. Each interface's plan is its only caller, and gives it dense arrays that it has
allocated or has checked against the job.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from normkit._core.call import Call, Job, Saved
from normkit._core.layout import Window


class Kernels[Array](Protocol):
    """One job, ready to run."""

    has_room_for_statistics: bool  # so that `forward` may be given none
    copies_bias: bool  # into `call.bias_copy`, if `forward` is given one

    def forward(
        self,
        call: Call[Array],
        *,
        y: Array,
        statistics: Array | None,
        bits: Array | None,
        updates: bool,
        exchange: Callable[[], None] | None,
    ) -> None:
        """The residual may be y. `exchange` replaces the batch's moments in `statistics` by those of all ranks."""

    def repeat(self, call: Call[Array], *, y: Array, statistics: Array) -> None:
        """y again, with the same bits, from what `forward` measured. For no job that is by rows."""

    def track(self, call: Call[Array], *, statistics: Array, measures: bool, updates: bool) -> None:
        """A forward pass without its output. Unless it `measures`, the statistics are given."""

    def backward(
        self, saved: Saved[Array], dy: Array, *, dx: Array, dweight: Array | None, dbias: Array | None,
        dresidual: Array | None, exchange: Callable[[Array], None] | None,
        dslope: Array | None = None, dtotal: Array | None = None,
    ) -> None:  # fmt: skip
        """dy may be dx, to which `dtotal` is added.

        `exchange` adds the other ranks' gradient sums, (statistics, 2), to ours in place.
        """


class Backend[Array](Protocol):
    def statistics_bytes(self, job: Job) -> int:
        """At least `job.statistics_bytes`. Unless the job is by rows, the buffer starts with those planes."""

    def bit_bytes(self, job: Job, threads: int) -> int:
        """The room for a job's gate bits. It must not depend on the order of axes, and sizes may be symbolic."""

    def kernels(self, job: Job, threads: int, backward: bool) -> Kernels[Array]:
        """With a backward pass, or without. May raise `Unavailable`."""


class Limit(NamedTuple):
    """Where a joint step runs, for one type.

    A type is listed where the step's error against float64 is within twice PyTorch's own.
    """

    least_bytes: int  # of the tensor that the step does without: where the passes saved outweigh its own cost
    most_inputs: int = 1 << 30  # the convolution's channels; the work that a step adds grows with them
    least_bytes_first: int | None = None  # in channels first; None where it never pays


class PointwiseInputs[Array](NamedTuple):
    x: Array  # images, dense in the layout of the job
    weight: Array  # (outputs, inputs)
    gamma: Array
    beta: Array


class Pointwise[Array](Protocol):
    """A 1×1 convolution and its BatchNorm."""

    def measure(self, inputs: PointwiseInputs[Array], *, kept: Sequence[Array]) -> Array:
        """Gives the convolution's mean and variance in float64, and fills `kept` for the other two."""

    def write(
        self, inputs: PointwiseInputs[Array], *, kept: Sequence[Array], residual: Array | None, y: Array,
        bits: Array | None,
    ) -> None: ...  # fmt: skip

    def backward(
        self, inputs: PointwiseInputs[Array], dy: Array, *, bits: Array | None, kept: Sequence[Array],
        dx: Array | None, dz: Array | None,
    ) -> tuple[Array, Array, Array]:  # fmt: skip
        """Fills dx and dz where they are given. Gives the gradients of the weight, gamma and beta."""


class Pool[Array](Protocol):
    """Max pooling of a norm's input. A choice is the winner's place in its window."""

    def choose(self, x: Array, *, signs: Array, winners: Array, choices: Array) -> None: ...

    def spread(self, x: Array, *, line: Array, dwinners: Array, choices: Array, dx: Array) -> None:
        """`line` has the centre, slope and intercept of each channel's dx."""


class JointBackend[Array](Protocol):
    @property
    def choice_dtype(self) -> str: ...

    def pointwise_bit_bytes(self, job: Job) -> int:
        """Sizes may be symbolic."""

    def kept_by_pointwise(self, weight: Array) -> list[Array]:
        """Empty arrays."""

    def pointwise(self, job: Job, inputs: int) -> Pointwise[Array]:
        """May raise `Unavailable`, as may `pool`."""

    def pool(self, window: Window, dtype: str) -> Pool[Array]: ...


class Unavailable(Exception):
    """No kernel can serve this job, so the formulas must."""


class NotYet(Unavailable):
    """A kernel may serve a later call like this one, so nothing is to be remembered."""


_warned: set[str] = set()


def warn_once(subject: str, message: str) -> None:
    if subject not in _warned:
        _warned.add(subject)
        warnings.warn(f"normkit: {message}", RuntimeWarning, stacklevel=2)
