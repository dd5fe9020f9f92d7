"""`--mean` and `--std`, as people type them."""

import math
import re
from typing import Any

import click

Values = tuple[float, ...]
_SEPARATORS = re.compile(r"[\s,;()\[\]]+")


def _numbers(text: str) -> Values:
    """Empty unless it is all numbers."""
    try:
        return tuple(float(part) for part in _SEPARATORS.split(text) if part)
    except ValueError:
        return ()


class ChannelValues(click.ParamType):
    name = "values"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Values:
        values = _numbers(value)
        if not values or not all(map(math.isfinite, values)):
            self.fail(f"{value!r} is not one number, or one for each channel, as in 0.485,0.456,0.406", param, ctx)
        return values


class CommandWithLists(click.Command):
    """Takes `--mean 0.4 0.5 0.6`, though click gives an option a fixed number of words."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = {name for param in self.params if isinstance(param.type, ChannelValues) for name in param.opts}
        words: list[str] = []
        for word in args:
            in_list = words and (words[-1].partition("=")[0] in options and "=" in words[-1])
            if (in_list or (len(words) > 1 and words[-2] in options)) and (_numbers(word) or word in ("]", ")")):
                words[-1] += f" {word}"
            else:
                words.append(word)
        return super().parse_args(ctx, words)


def in_unit_range(mean: Values, std: Values) -> tuple[Values, Values]:
    """A mean above 1 can only be for pixels in 0..255, and the std goes with it."""
    if min(std, default=1) <= 0:
        raise click.BadParameter(f"every value must be above 0, got {std}", param_hint="--std")
    if max(mean, default=0) <= 1:
        return mean, std
    if not std:
        raise click.ClickException("this --mean is for pixels in 0..255; give --std in the same units, or --std 1")
    return tuple(value / 255 for value in mean), tuple(value / 255 for value in std)
