"""The `normkit` command."""

import sys

_EXTRA = {
    "click",
    "jinja2",
    "joblib",
    "matplotlib",
    "PIL",
    "safetensors",
    "sklearn",
    "tabulate",
    "timm",
    "torch",
    "torchvision",
    "tqdm",
}


def main() -> None:
    try:
        from normkit._cli.commands import normkit

        normkit(prog_name="normkit")
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in _EXTRA:
            raise
        sys.exit(f"Error: this command needs {error.name}; in normkit's folder, run: pip install '.[cli]'")


if __name__ == "__main__":
    main()
