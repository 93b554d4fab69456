import numpy as np
import pytest

from agriseg_tf import plot
from agriseg_tf.classes import VOID, ClassEntry, ClassSet
from agriseg_tf.plot.overlay import render_overlay_layer


def make_square_labels():
    labels = np.zeros((120, 320), np.uint8)
    labels[50:90, 50:90] = 1
    return labels


@pytest.mark.parametrize("color", [(60, 160, 40), (0, 0, 0), (255, 255, 255)])
def test_region_is_visible_against_a_background_and_classes_of_the_same_colour(color):
    classes = ClassSet([ClassEntry(0, "crop", color), ClassEntry(1, "weed", color)])
    overlay = plot.paint(np.full((120, 320, 3), color, np.uint8), make_square_labels(), classes).mean(-1)
    assert np.abs(overlay[70, 47:53] - overlay[70, 20]).max() > 80
    assert np.ptp(overlay[:45]) == 0


def test_legend_does_not_depend_on_the_classes_present():
    classes, image = ClassSet.from_names(["soil", "$crop$", "weed"]), np.zeros((120, 320, 3), np.uint8)
    first, second = (
        plot.paint(image, labels, classes, legend=True)
        for labels in (make_square_labels(), 2 * make_square_labels())
    )
    np.testing.assert_array_equal(first[:45], second[:45])
    assert all((first[:24] == color).all(-1).any() for color in classes.colors)


def test_legend_of_many_classes_does_not_cover_the_image():
    classes, image = (
        ClassSet.from_names([f"class {n}" for n in range(255)]),
        np.zeros((120, 320, 3), np.uint8),
    )
    with_legend, without_legend = (
        plot.paint(image, make_square_labels(), classes, legend=flag) for flag in (True, False)
    )
    np.testing.assert_array_equal(with_legend[24:], without_legend[24:])
    assert plot.paint(image[:1, :1], make_square_labels()[:1, :1], classes, legend=True).shape == (1, 1, 3)


def test_composited_layer_equals_paint():
    classes, labels = ClassSet.from_names(["soil", "crop"]), make_square_labels()
    labels[:20] = VOID
    layer = render_overlay_layer(labels, classes.colors)
    opacity = layer[..., 3:] / 255
    overlay = plot.paint(np.full((120, 320, 3), 100, np.uint8), labels, classes)
    np.testing.assert_allclose(100 * (1 - opacity) + layer[..., :3] * opacity, overlay, atol=2)
