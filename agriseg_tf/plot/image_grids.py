"""Grids of images with their masks, labels and class probabilities."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.image import AxesImage
from matplotlib.patches import Patch

from agriseg_tf.classes import ClassSet
from agriseg_tf.errors import UsageError
from agriseg_tf.inference.divmbest import disagreement
from agriseg_tf.plot.figure import Figure, escape_mathtext
from agriseg_tf.plot.overlay import find_present_classes, paint

_PANEL_INCHES = 3.4
# A wider image is subsampled first, because a panel displays far fewer pixels.
_MAX_PANEL_PIXELS = 1000
_MAX_CLASS_PANELS = 34


def overlays(
    images: Sequence[np.ndarray],
    labels: Sequence[np.ndarray],
    classes: ClassSet,
    masks: Sequence[np.ndarray] | None = None,
) -> Figure:
    """Plot a row for each image: the image, its mask if provided, and its predicted labels.

    Args:
        images: RGB arrays, (H, W, 3).
        labels: Predicted class indices for each image, (H, W).
        classes: The classes that `labels` and `masks` index.
        masks: The ground truth for each image, (H, W).

    Returns:
        The figure.
    """
    layers = {"Prediction": labels} if masks is None else {"Ground truth": masks, "Prediction": labels}
    class_indices = sorted(
        {
            index
            for layer in layers.values()
            for label_map in layer
            for index in find_present_classes(label_map, classes)
        }
    )
    heights = [_PANEL_INCHES * image.shape[0] / image.shape[1] for image in images]
    columns = 1 + len(layers)
    legend_columns = _get_legend_column_count(classes, columns)
    figure = Figure(
        _PANEL_INCHES * columns, sum(heights) + 0.4 + 0.25 * -(-len(class_indices) // legend_columns)
    )
    grid = figure.subplots(len(images), columns, squeeze=False, height_ratios=heights)
    for row, image in enumerate(images):
        panels = [image, *(paint(image, layer[row], classes) for layer in layers.values())]
        for axes, panel, title in zip(grid[row], panels, ["Image", *layers], strict=True):
            axes.imshow(np.asarray(panel, np.uint8))
            axes.set(title="" if row else title)
            axes.set_axis_off()
    _add_legend(figure, classes, class_indices, legend_columns)
    return figure


def alternatives(image: np.ndarray, labellings: np.ndarray, classes: ClassSet) -> Figure:
    """Plot an image, the disagreement between its labellings, and each labelling.

    Args:
        image: RGB, (H, W, 3).
        labellings: (M, H, W), best first, as `DeepSSVM.alternatives` returns for one frame.
        classes: The classes that `labellings` indexes.

    Returns:
        The figure.

    Raises:
        UsageError: If the shapes do not match.
    """
    labellings = np.asarray(labellings)
    if labellings.ndim != 3 or labellings.shape[1:] != image.shape[:2]:
        raise UsageError(
            f"The image and labellings have shapes {image.shape} and {labellings.shape}, but must be (H, W, 3) "
            "and (M, H, W). Pass one frame's arrays, not a batch."
        )
    changed_fractions = [np.mean(labels != labellings[0]) for labels in labellings]
    stride = -(-image.shape[1] // _MAX_PANEL_PIXELS)
    image, labellings = image[::stride, ::stride], labellings[:, ::stride, ::stride]
    class_indices = find_present_classes(np.concatenate(labellings), classes)
    columns = min(4, len(labellings) + 2)
    legend_columns = _get_legend_column_count(classes, columns)
    figure, panels = _create_panel_grid(
        image, len(labellings) + 2, columns, _PANEL_INCHES, -(-len(class_indices) // legend_columns)
    )
    _draw_panel(panels[0], image, "Image")
    disagreement_map = _draw_panel(panels[1], disagreement(labellings[None])[0], "Disagreement with the best")
    _add_colorbar(figure, panels[1], disagreement_map)
    for number, (axes, labels) in enumerate(zip(panels[2:], labellings, strict=True)):
        title = f"{number + 1}: {changed_fractions[number]:.1%} of pixels differ" if number else "1: the best"
        _draw_panel(axes, paint(image, labels, classes), title)
    _add_legend(figure, classes, class_indices, legend_columns)
    return figure


def coarse(image: np.ndarray, probabilities: np.ndarray, classes: ClassSet) -> Figure:
    """Plot an image and each class's probability map, in descending order of mean probability.

    Args:
        image: RGB, (H, W, 3).
        probabilities: (h, w, L), as `CoarseReranker.coarse` returns for one frame.
        classes: The L classes.

    Returns:
        The figure.

    Raises:
        UsageError: If the shapes do not match.
    """
    probabilities = np.asarray(probabilities)
    if probabilities.shape[2:] != (len(classes),) or image.ndim != 3:
        raise UsageError(
            f"The image and probabilities have shapes {image.shape} and {probabilities.shape}, but must be "
            f"(H, W, 3) and (h, w, {len(classes)}). Pass one frame's arrays, not a batch."
        )
    class_fractions = probabilities.mean((0, 1))
    order = np.argsort(-class_fractions, kind="stable")[:_MAX_CLASS_PANELS]
    figure, panels = _create_panel_grid(image, len(order) + 2, min(6, len(order) + 2), 0.6 * _PANEL_INCHES, 0)
    stride, extent = -(-image.shape[1] // _MAX_PANEL_PIXELS), (0, image.shape[1], image.shape[0], 0)
    _draw_panel(panels[0], image[::stride, ::stride], "Image", extent)
    _draw_panel(panels[1], probabilities @ classes.colors, "Class colours, mixed", extent)
    for axes, index in zip(panels[2:], order, strict=True):
        title = f"{escape_mathtext(classes.names[index])} {class_fractions[index]:.0%}"
        heatmap = _draw_panel(axes, probabilities[..., index], title, extent)
    _add_colorbar(figure, panels[-1], heatmap)
    return figure


def _create_panel_grid(
    image: np.ndarray, panel_count: int, columns: int, inches: float, legend_lines: int
) -> tuple[Figure, list[Axes]]:
    """Create a figure with `panel_count` panels of the image's aspect ratio."""
    rows, height = -(-panel_count // columns), inches * np.clip(image.shape[0] / image.shape[1], 0.2, 2)
    figure = Figure(inches * columns, rows * (height + 0.3) + 0.25 * legend_lines)
    return figure, [figure.add_subplot(rows, columns, number + 1) for number in range(panel_count)]


def _draw_panel(axes: Axes, array: np.ndarray, title: str, extent: Any = None) -> AxesImage:
    """Draw an RGB image from 0 to 255, or a heatmap from 0 to 1."""
    axes.set_title(title, size=10)
    axes.set_axis_off()
    if array.ndim == 2:
        return axes.imshow(array, "magma", vmin=0, vmax=1, extent=extent)
    return axes.imshow(np.asarray(array, np.uint8), extent=extent)


def _add_colorbar(figure: Figure, axes: Axes, heatmap: AxesImage) -> None:
    """Draw the colour bar inside the panel, so that all panels keep the same size."""
    colorbar = figure.colorbar(
        heatmap, axes.inset_axes((0.03, 0.55, 0.025, 0.38)), ticks=(0, 1), format="{x:.0%}"
    )
    colorbar.ax.tick_params(colors="white", labelsize=8, length=0)
    colorbar.ax.spines[:].set_edgecolor("white")


def _get_legend_column_count(classes: ClassSet, columns: int) -> int:
    return columns + 1 if max(map(len, classes.names)) > 16 else 2 * columns


def _add_legend(figure: Figure, classes: ClassSet, class_indices: Sequence[int], legend_columns: int) -> None:
    swatches = [Patch(facecolor=classes.colors[index] / 255, edgecolor="0.3") for index in class_indices]
    names = [escape_mathtext(classes.names[index]) for index in class_indices]
    figure.legend(swatches, names, loc="outside lower center", ncols=legend_columns, frameon=False)
