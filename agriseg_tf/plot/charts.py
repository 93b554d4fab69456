"""Charts of scores and datasets."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.ticker import FuncFormatter, MaxNLocator

from agriseg_tf.data import Dataset
from agriseg_tf.errors import UsageError
from agriseg_tf.metrics import Report
from agriseg_tf.plot.figure import Figure, escape_mathtext

# With more classes, the cells are too small for numbers.
_MAX_ANNOTATED_CLASSES = 40


def confusion(report: Report, normalize: str = "recall") -> Figure:
    """Plot the confusion matrix in percent.

    Args:
        report: The evaluation.
        normalize: "recall" makes each row sum to 100, and "precision" each column.

    Returns:
        The figure.

    Raises:
        UsageError: If `normalize` has another value.
    """
    if normalize not in ("recall", "precision"):
        raise UsageError(f"`normalize` must be 'recall' or 'precision'. Received {normalize!r}.")
    totals = report.confusion.sum(1 if normalize == "recall" else 0, keepdims=True)
    percent = 100 * report.confusion / np.where(totals, totals, np.nan)
    names = list(map(escape_mathtext, report.classes.names))
    matrix_inches = min(0.36 * len(names), 20)
    figure = Figure(matrix_inches + 2.6, matrix_inches + 2.2)
    axes = figure.subplots()
    axes.imshow(percent, cmap="Blues", vmin=0, vmax=100)
    font_size = min(10, 50 * matrix_inches / len(names))
    axes.set_xticks(range(len(names)), names, rotation=45, ha="right", rotation_mode="anchor", size=font_size)
    axes.set_yticks(range(len(names)), names, size=font_size)
    mean = report.mean_recall if normalize == "recall" else report.mean_precision
    axes.set(xlabel="predicted", ylabel="true", title=f"{normalize.capitalize()}, % (mean {100 * mean:.1f})")
    if len(names) <= _MAX_ANNOTATED_CLASSES:
        for (row, column), value in np.ndenumerate(percent):
            if value >= 0.5 or row == column:
                text, color = "–" if np.isnan(value) else f"{value:.0f}", "white" if value > 55 else "black"
                axes.text(column, row, text, ha="center", va="center", size=9, color=color)
    return figure


def class_frequencies(data: Dataset, split: str = "train") -> Figure:
    """Plot each class's fraction of the labelled pixels, on a logarithmic scale.

    Args:
        data: The dataset.
        split: The split whose masks are counted.

    Returns:
        The figure.
    """
    percent = 100 * data.class_frequencies(split)
    figure = Figure(6.5, 1.2 + 0.26 * len(percent))
    axes = figure.subplots()
    bars = axes.barh(
        range(len(percent)), percent, color=data.classes.colors / 255, edgecolor="0.3", linewidth=0.5
    )
    axes.bar_label(bars, [f"{value:.2g}%" if value < 99 else "100%" for value in percent], padding=3, size=9)
    axes.set_yticks(range(len(percent)), list(map(escape_mathtext, data.classes.names)))
    axes.set(
        xscale="log", xlim=(min(0.1, percent[percent > 0].min() / 2), 200), ylim=(len(percent) - 0.4, -0.6)
    )
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}%"))
    axes.set_title(f"Share of labelled pixels in {escape_mathtext(split)}")
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def history(epochs: Sequence[Mapping[str, float]]) -> Figure:
    """Plot the training and validation loss and mIoU by epoch.

    Args:
        epochs: Keras's logs for each epoch.

    Returns:
        The figure.
    """
    figure = Figure(8, 3)
    for axes, key, title in zip(figure.subplots(1, 2), ("loss", "mean_iou"), ("Loss", "mIoU"), strict=True):
        for prefix, label in (("", "train"), ("val_", "val")):
            points = [
                (epoch, logs[prefix + key]) for epoch, logs in enumerate(epochs, 1) if prefix + key in logs
            ]
            if points:
                axes.plot(*zip(*points, strict=True), marker=".", label=label)
        axes.set(title=title, xlabel="epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
    return figure
