"""Triton kernels. Start at `plan.py`. Triton is imported when the first tensor on a GPU arrives."""

from typing import Any


def available(device: Any) -> bool:
    try:
        from normkit._gpu.runtime import usable
    except ImportError:
        return False
    return usable(device)


def joint_steps() -> Any:
    from normkit._gpu import joint

    return joint


def launcher(job: Any, device: Any) -> Any:
    from normkit._gpu.plan import ChannelPlan, RowPlan

    return (RowPlan if job.by_rows else ChannelPlan)(job, device)
