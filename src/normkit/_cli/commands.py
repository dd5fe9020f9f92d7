"""The commands and their options."""

import json
import sys
from pathlib import Path
from typing import Any

import click

from normkit._cli import limits
from normkit._cli.channel_values import ChannelValues, CommandWithLists, in_unit_range


def _existing(text: str) -> Path:
    if not Path(text).exists():
        raise click.ClickException(f"{text} does not exist")
    return Path(text)


_BATCH, _SIZE = click.IntRange(1, limits.BATCH), click.IntRange(1, limits.SIZE)
_device = click.option("--device", help="Such as cpu or cuda:1.  [default: a GPU if there is one]")
_json = click.option("--json", "as_json", is_flag=True, help="Print JSON in place of the table.")


@click.group(context_settings={"show_default": True, "help_option_names": ["-h", "--help"]})
@click.version_option(package_name="normkit")
def normkit() -> None:
    """Fast, correct normalization layers for NumPy and PyTorch."""


@normkit.command()
@click.argument("model", default="mobilenet_v2")
@click.option("--batch", type=_BATCH, default=16, help="Samples in a step.")
@click.option("--size", type=_SIZE, default=224, help="Their height and width, or their tokens.")
@click.option(
    "--dtype",
    "--type",
    type=click.Choice(["float32", "bfloat16", "float16", "float64"]),
    default="float32",
    help="The 16-bit types run under autocast.",
)
@click.option("--layout", type=click.Choice(["channels_last", "channels_first"]), default="channels_last")
@_device
@click.option("--steps", type=click.IntRange(1, limits.STEPS), default=9, help="Timed steps of each model.")
@click.option("--compile", "with_compile", is_flag=True, help="Also time torch.compile of the original.")
@click.option("--low-memory", is_flag=True, help="Also time the model converted with low_memory=True.")
@_json
def bench(model: str, as_json: bool, **options: Any) -> None:
    """Time a training step of MODEL before and after conversion.

    MODEL is a torchvision or timm name, a model type of transformers or diffusers (such as llama, vit,
    dit or flux), or module:function. LIBRARY/NAME insists on one library. The weights are random, so
    nothing is downloaded. Exits with 1 if the two models disagree.
    """
    limits.check_images(options["batch"], options["size"])
    from normkit._cli.bench import describe, run

    report = run(model, **options)
    click.echo(json.dumps(report, indent=1) if as_json else describe(report))
    sys.exit(0 if report["agreement"]["ok"] else 1)


@normkit.command(cls=CommandWithLists)
@click.argument("model", required=False)
@click.option("--weights", type=_existing, metavar="PATH", help="A checkpoint: safetensors, or a file of torch.save.")
@click.option("--key", help="Where the weights are in a checkpoint that holds several sets, such as ema.")
@click.option("--pretrained", is_flag=True, help="Download the named model's published weights.")
@click.option(
    "--data", type=_existing, metavar="PATH", help="A folder of images, or a .npy file of inputs ready for the model."
)
@click.option("--batch", type=_BATCH, default=32, help="Use the size that training uses.")
@click.option("--limit", type=click.IntRange(min=1), default=2048, help="Take at most this many samples, at random.")
@click.option("--size", type=_SIZE, help="Crop images to this size.  [default: the timm model's, or 224]")
@click.option(
    "--mean", type=ChannelValues(), multiple=True, help="Subtract from images: one value, or 0.485,0.456,0.406."
)
@click.option("--std", type=ChannelValues(), multiple=True, help="Then divide by this.")
@click.option("--html", type=click.Path(dir_okay=False, path_type=Path), help="Also write a report with plots.")
@_device
@_json
def diagnose(as_json: bool, **options: Any) -> None:
    """Find the norm layers, or the inputs, that make MODEL evaluate worse than it trains.

    MODEL is a torchvision or timm name, or module:function. Without --data, and so also without MODEL,
    it checks what the weights alone can show. Exits with 3 on a serious finding.
    """
    if options["key"] is not None and options["weights"] is None:
        raise click.ClickException("--key names a part of a checkpoint; give that with --weights")
    if options["model"] is None and (
        options["pretrained"] or options["weights"] is None or options["data"] is not None
    ):
        raise click.ClickException("name a MODEL; only --weights alone works without one")
    options["mean"], options["std"] = in_unit_range(sum(options["mean"], ()), sum(options["std"], ()))
    from normkit._cli.diagnose import run

    report = run(**options)
    click.echo(json.dumps(report.to_dict(), indent=1) if as_json else report)
    sys.exit(3 if report.serious else 0)


@normkit.command()
@click.option(
    "--data",
    type=_existing,
    metavar="PATH",
    help="A folder with a subfolder of images per class, or a .npz of x and y.",
)
@click.option(
    "--size", type=click.IntRange(1, limits.COMPARED_SIZE), default=16, help="Resize a folder's images to this."
)
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), default="comparison", help="For the results.")
@click.option(
    "--seeds", type=click.IntRange(1, limits.SEEDS), help="Runs of each setting.  [default: 3, or 2 with --quick]"
)
@click.option("--target", type=click.FloatRange(0, 1), default=0.9, help="The held-out accuracy to reach.")
@click.option("--quick", is_flag=True, help="Fewer settings and steps: too few to rank the methods.")
def compare(**options: Any) -> None:
    """Train one deep network with each kind of normalization, and measure what it changes.

    The default data are scikit-learn's handwritten digits. It runs on the CPU.
    """
    from normkit._cli.compare.study import run

    click.echo(run(**options))
