"""The commands and their options."""

import json
import sys
from typing import Any

import click


@click.group(context_settings={"show_default": True, "help_option_names": ["-h", "--help"]})
@click.version_option(package_name="normkit")
def normkit() -> None:
    """Fast, correct normalization layers for NumPy and PyTorch."""


@normkit.command()
@click.argument("model", default="mobilenet_v2")
@click.option("--batch", type=click.IntRange(min=1), default=16, help="Images in a step.")
@click.option("--size", type=click.IntRange(min=1), default=224, help="Their height and width.")
@click.option(
    "--dtype",
    "--type",
    type=click.Choice(["float32", "bfloat16", "float16", "float64"]),
    default="float32",
    help="The 16-bit types run under autocast.",
)
@click.option("--layout", type=click.Choice(["channels_last", "channels_first"]), default="channels_last")
@click.option("--device", help="Such as cpu or cuda:1.  [default: a GPU if there is one]")
@click.option("--steps", type=click.IntRange(min=1), default=9, help="Timed steps of each model.")
@click.option("--compile", "with_compile", is_flag=True, help="Also time torch.compile of the original.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of the table.")
def bench(model: str, as_json: bool, **options: Any) -> None:
    """Time a training step of MODEL before and after conversion.

    MODEL is a torchvision or timm name (timm/NAME insists on timm), or module:function. The weights
    are random, so nothing is downloaded. Exits with 1 if the two models disagree.
    """
    from normkit._cli.bench import describe, run

    report = run(model, **options)
    click.echo(json.dumps(report, indent=1) if as_json else describe(report))
    sys.exit(0 if report["agreement"]["ok"] else 1)
