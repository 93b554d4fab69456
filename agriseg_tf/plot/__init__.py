"""Plots. Each function returns a Matplotlib figure, which a notebook displays and `save` writes to a file."""

from agriseg_tf.plot.charts import class_frequencies, confusion, history
from agriseg_tf.plot.figure import Figure, save
from agriseg_tf.plot.image_grids import alternatives, coarse, overlays
from agriseg_tf.plot.overlay import paint

__all__ = [
    "Figure",
    "alternatives",
    "class_frequencies",
    "coarse",
    "confusion",
    "history",
    "overlays",
    "paint",
    "save",
]
