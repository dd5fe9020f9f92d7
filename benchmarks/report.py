"""What the benchmark scripts share."""

import argparse
from collections.abc import Callable
from types import ModuleType
from unittest import mock

import torch

from normkit._cli.timing import environment

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def monai_networks() -> ModuleType:
    """MONAI 1.6 marks two classes for TorchScript, which PyTorch 2.16 lacks."""
    with mock.patch.object(torch.jit, "interface", lambda kind: kind, create=True):
        from monai.networks import nets
    return nets


def show(name: str, times: dict[str, float]) -> None:
    """The first rival's time, and how many times longer each other one takes."""
    (first, ours), *others = times.items()
    ratios = "".join(f"  {rival} {seconds / ours:5.2f}×" for rival, seconds in others)
    print(f"{name:62} {first} {ours * 1e3:9.3f} ms{ratios}", flush=True)


def run_sections(description: str | None, *sections: Callable[[], None]) -> None:
    by_name = {section.__name__: section for section in sections}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("sections", nargs="+", choices=by_name)
    chosen = parser.parse_args().sections
    torch.backends.cudnn.benchmark = True
    print(environment(DEVICE))
    for name in chosen:
        print(f"\n{name}: {by_name[name].__doc__}")
        by_name[name]()
