"""Draws images/axes.png: which values share one mean and variance, in each norm."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

ALL = slice(None)
SHARED = {
    "Batch": (ALL, 0, ALL),
    "Ghost batch": (slice(2), 0, ALL),
    "Instance": (0, 0, ALL),
    "Group": (0, slice(3), ALL),
    "Layer, RMS": (0, ALL, ALL),
}

figure = Figure((11, 2.6), dpi=110, layout="constrained")
figure.get_layout_engine().set(rect=(0.03, 0, 0.97, 1))
for axes, (name, shared) in zip(figure.subplots(1, 5, subplot_kw={"projection": "3d"}), SHARED.items(), strict=True):
    colours = np.full((4, 6, 5), "#eeeeee")
    colours[shared] = "#3b82c4"
    axes.voxels(np.ones(colours.shape, bool), facecolors=colours, edgecolors="#777777", linewidth=0.4, shade=False)
    axes.set(title=name, xticks=[], yticks=[], zticks=[])
    axes.view_init(20, -135)
    for axis, label in ((axes.xaxis, "samples"), (axes.yaxis, "channels"), (axes.zaxis, "positions")):
        axis.set_label_text(label)
        axis.labelpad = -12
        axis.pane.set_visible(False)
        axis.line.set_linewidth(0)
figure.savefig(Path(__file__).with_name("images") / "axes.png", metadata={"Software": None})
