"""The one cache of plans. A key holds all that its plans depend on, so nothing is ever invalidated."""

from collections.abc import Hashable
from typing import Any

_MOST_KEYS = 4096

# Each interface has keys and plans of its own form.
plans: dict[Hashable, Any] = {}


def remember(key: Hashable, plan: object) -> None:
    if len(plans) >= _MOST_KEYS:
        plans.clear()
    plans[key] = plan
