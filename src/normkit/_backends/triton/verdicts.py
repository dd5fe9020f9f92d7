"""A kernel earns its place on each card: it serves only once it has passed a trial there.

A verdict is kept on disk, for the card, the Triton version and this source. An error in compiling or launching
may not last, so it stands only for the process.
"""

import contextlib
import functools
import hashlib
import os
import threading
from pathlib import Path
from typing import Protocol

import torch

from normkit._backends.triton import runtime
from normkit._core.backend import NotYet, Unavailable, warn_once

ENABLED = not runtime.INTERPRETED  # where a trial would take longer than all the calls that it guards
_PASSED = "passed"
_verdicts: dict[tuple[torch.device, object], str] = {}
_one_at_a_time = threading.Lock()


class Trial(Protocol):
    """Runs a variant on small inputs of its own. It is a named tuple, whose fields say which variant."""

    def run(self, device: torch.device, checked: bool) -> str | None:
        """What differs from the formulas. Unless it is `checked`, it only makes the launches, on any values."""


@functools.cache
def _setting(device: torch.device) -> str:
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else "the interpreter"
    return f"{card}, Triton {runtime.VERSION}, PyTorch {torch.__version__}"


@functools.cache
def _source_digest() -> bytes:
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.rglob("*.py"))))).digest()


def _judge(trial: Trial, device: torch.device) -> str:
    name = hashlib.sha256(_source_digest() + f"{_setting(device)}{trial!r}".encode()).hexdigest()
    path, verdict = runtime.cache_folder() / "normkit" / name, ""
    with contextlib.suppress(OSError, ValueError):
        verdict = path.read_text("utf-8")
    if verdict.startswith("wrong") and verdict.endswith("\n"):
        return verdict.strip()
    runtime.tickets_of(device)
    runtime.build(runtime.rehearse(lambda: trial.run(device, checked=False)))
    if verdict == f"{_PASSED}\n":
        return _PASSED
    mismatch = trial.run(device, checked=True)
    verdict = _PASSED if mismatch is None else f"wrong {mismatch}"
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        (draft := path.with_suffix(f".{os.getpid()}")).write_text(f"{verdict}\n", "utf-8")
        draft.replace(path)
    return verdict


def require(trial: Trial, device: torch.device) -> None:
    """Raises `Unavailable` unless the variant is right on this card. It touches no state, and makes no collective."""
    if not ENABLED:
        return
    if (device, trial) not in _verdicts:
        if runtime.capturing(device):
            raise NotYet  # a trial makes the host wait, which would end the capture
        with _one_at_a_time, torch.no_grad():
            try:
                _verdicts[device, trial] = _verdicts.get((device, trial)) or _judge(trial, device)
            except Exception as error:
                _verdicts[device, trial] = f"{type(error).__name__}: {str(error).strip()[-300:]}"
    if (verdict := _verdicts[device, trial]) != _PASSED:
        warn_once(
            "triton",
            f"a GPU kernel failed its check, so PyTorch's operators serve in its place. Results stay right. "
            f"Please report this: {verdict}; {_setting(device)}; {trial!r}",
        )
        raise Unavailable
