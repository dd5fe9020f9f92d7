"""The public function."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from normkit.torch._compat import private
from normkit.torch._run.checks import check_module
from normkit.torch._tools.batches import Forward, check_batches, check_initialized, feed, unwrapped
from normkit.torch._tools.diagnose.checks import LayerState, findings_for
from normkit.torch._tools.diagnose.observe import observe
from normkit.torch._tools.diagnose.report import Report


def diagnose(
    model: nn.Module, batches: Iterable[Any] | None, *, forward: Forward | None = None, progress: bool | None = None
) -> Report:
    """Find the BatchNorm layers that make a model evaluate worse than it trains. Changes nothing.

    Give batches of the size that training uses. With None, only the model's own state is checked.
    `forward` and `progress` are as for `recalibrate`.
    """
    from tqdm.auto import tqdm

    check_module(model)
    check_batches(batches)
    check_initialized(model)
    names = {
        layer: name
        for name, layer in model.named_modules()
        if isinstance(layer, private.BatchNormBase) and layer.running_mean is not None
    }
    evidence = {}
    if batches is not None:
        with tqdm(batches, "diagnose", leave=False, disable=None if progress is None else not progress) as shown:
            evidence = observe(unwrapped(model), list(names), shown, forward or feed)
    layers = [LayerState(names[layer], layer, evidence.get(layer)) for layer in dict.fromkeys([*evidence, *names])]
    return Report(findings_for(layers), layers)
