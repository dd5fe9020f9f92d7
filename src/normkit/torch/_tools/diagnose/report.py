"""A diagnosis as a table, as data, and as one HTML page."""

import base64
import dataclasses
import io
import os
from importlib import resources
from pathlib import Path
from typing import Any

from normkit.torch._tools import remarks
from normkit.torch._tools.diagnose.finding import Finding
from normkit.torch._tools.diagnose.sample import Sample
from normkit.torch._tools.diagnose.state import LayerState


def _plot(layer: LayerState) -> str:
    """Each channel's running statistics against the data's, or alone where there are no data. A base64 PNG."""
    from matplotlib.figure import Figure

    figure, fed = Figure((7, 2.6), dpi=110), layer.fed
    figure.subplots_adjust(0.13, 0.19, 0.98, 0.96, wspace=0.36)
    quantities = [("mean", layer.mean, fed and fed.mean), ("std", layer.variance.sqrt(), fed and fed.variance.sqrt())]
    for axes, (name, running, data) in zip(figure.subplots(1, 2), quantities, strict=True):
        if fed is None or data is None:
            axes.plot(running, ".")
            axes.set(xlabel="channel", ylabel=f"running {name}")
        else:
            axes.plot(running[fed.counts > 0], data[fed.counts > 0], ".")
            start = axes.get_xlim()[0]
            axes.axline((start, start), slope=1, color="0.6", linewidth=1)
            axes.set(xlabel=f"running {name}", ylabel=f"{name} of the data")
        axes.locator_params(nbins=4)
    image = io.BytesIO()
    figure.savefig(image, format="png", metadata={"Software": None})
    return base64.b64encode(image.getvalue()).decode()


class Report:
    """`findings` is worst first, and `unchecked` has the norms that the data did not reach. Prints as a table."""

    def __init__(
        self,
        findings: list[Finding],
        *,
        layers: list[LayerState],
        norms: int,
        fed: int,
        unchecked: dict[str, str],
        sample: Sample | None,
    ) -> None:
        self.findings, self.unchecked = findings, unchecked
        self._layers, self._norms, self._fed, self._sample = layers, norms, fed, sample

    @property
    def serious(self) -> bool:
        return any(finding.serious for finding in self.findings)

    @property
    def summary(self) -> str:
        serious = sum(finding.serious for finding in self.findings)
        if self.findings:
            parts = [f"Findings: {len(self.findings)}, serious: {serious}."]
        elif not self._norms:
            parts = ["The model has no norm layers to check. Its weights are finite."]
        elif self._sample is None:
            parts = ["The weights and statistics show nothing, but most checks need data."]
        else:
            parts = ["Nothing found in the part that was checked." if self.unchecked else "No findings."]
        parts.append(f"Norm layers checked: {self._norms}, against data: {self._fed}.")
        if self.unchecked:
            parts.append(f"Not checked in full: {remarks.by_reason(self.unchecked)}")
        if self._sample is not None and self._sample.flaw:
            parts.append(f"{self._sample.flaw} It shows only large shifts, and cannot supply new statistics.")
        return " ".join(parts)

    def to_dict(self) -> dict[str, Any]:
        """Ready for JSON."""
        fields = ("layer", "kind", "serious", "message", "recalibrate")
        findings = [
            {name: getattr(finding, name) for name in fields}
            | {"correction": finding.correction and dataclasses.asdict(finding.correction)}
            for finding in self.findings
        ]
        about = {"layers": self._norms, "serious": self.serious, "summary": self.summary, "unchecked": self.unchecked}
        return about | {"findings": findings}

    def __str__(self) -> str:
        from tabulate import tabulate

        if not self.findings:
            return self.summary
        rows = [("serious" if f.serious else "minor", f.layer or "(model)", f.kind, f.message) for f in self.findings]
        headers, widths = ("", "layer", "kind", "evidence and fix"), [None, None, None, 70]
        return f"{tabulate(rows, headers, maxcolwidths=widths, disable_numparse=True)}\n\n{self.summary}"

    __repr__ = __str__

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained HTML page, with plots for every layer that has running statistics."""
        import jinja2

        template = resources.files(__package__).joinpath("report.html").read_text("utf-8")
        page = jinja2.Template(template, autoescape=True).render(
            report=self,
            layers=self._layers,
            plot=_plot,
            places={layer.name: place for place, layer in enumerate(self._layers)},
        )
        Path(path).write_text(page, "utf-8")
