"""How the tools say what they left undone."""

import warnings
from collections import defaultdict
from collections.abc import Mapping

_MOST_NAMES = 3


def by_reason(reasons: Mapping[str, str]) -> str:
    """Layer names, grouped by the reason given for each."""
    groups = defaultdict(list)
    for name, reason in reasons.items():
        groups[reason].append(repr(name) if name else "the model")
    parts = []
    for reason, names in groups.items():
        more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
        parts.append(f"{', '.join(names[:_MOST_NAMES])}{more}: {reason}.")
    return " ".join(parts)


def warn(message: str) -> None:
    """At the line that called the tool."""
    warnings.warn(f"normkit: {message}", stacklevel=3)


def check_callable(name: str, function: object, example: str) -> None:
    if function is not None and not callable(function):
        raise TypeError(f"{name} must be a function, as in {name}={example}; got {type(function).__name__}")
