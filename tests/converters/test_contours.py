import cv2
import numpy as np
import pytest
from pycocotools import mask as coco_mask

from agriseg_tf.data.converters.contours import trace_polygons


@pytest.mark.parametrize("density", [0, 0.2, 0.5, 0.7, 0.9, 1])
def test_polygons_are_exact_under_both_fill_rules(density):
    rng = np.random.default_rng(0)
    for _ in range(30):
        height, width = rng.integers(1, 20, 2).tolist()
        expected = rng.random((height, width)) < density
        by_centres, with_outline = np.zeros((2, height, width), np.uint8)
        for polygon in trace_polygons(expected):
            by_centres += coco_mask.decode(coco_mask.frPyObjects([polygon.ravel()], height, width))[..., 0]
            cv2.fillPoly(with_outline, [polygon.astype(np.int32)], 1)
        np.testing.assert_array_equal(by_centres, expected)
        np.testing.assert_array_equal(with_outline, expected)
