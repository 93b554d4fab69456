from functools import partial

import numpy as np
import pytest
from pycocotools import mask as coco_mask

from agriseg_tf.data.importers import polygon_fill
from agriseg_tf.data.importers.rasterization import Shape, encode_polygons, rasterize_shapes
from tests.helpers.fuzzing import get_fuzz_iterations


def make_polygon(rng, size):
    """Return vertices that may be outside the image, repeated, or on a grid that causes rounding ties."""
    vertices = rng.uniform(-0.3, 1.3, (rng.integers(3, 12), 2)) * size[::-1] * rng.choice([0.1, 1, 1, 5])
    if step := rng.choice([0, 0.1, 0.5, 1, 4]):
        vertices = (vertices / step).round() * step
    return vertices.repeat(rng.integers(1, 3, len(vertices)), axis=0)


@pytest.mark.parametrize("batch_size", [50, 1 << 14])
def test_runs_match_pycocotools(monkeypatch, batch_size):
    monkeypatch.setattr(polygon_fill, "_MAX_BATCH_CROSSINGS", batch_size)
    for seed_source in get_fuzz_iterations(40):
        rng = np.random.default_rng(seed_source.getrandbits(32))
        size = tuple(rng.integers(1, rng.choice([10, 60, 400]), 2).tolist())
        polygons = [make_polygon(rng, size) for _ in range(10)]
        for polygon, runs in zip(polygons, polygon_fill.fill_polygons(polygons, size), strict=True):
            lengths = np.diff(runs, prepend=0, append=size[0] * size[1])
            actual = (np.arange(len(lengths)) % 2).repeat(lengths).reshape(size, order="F")
            assert np.array_equal(
                actual, coco_mask.decode(coco_mask.frPyObjects([polygon.ravel()], *size))[..., 0]
            )


def test_union_of_rings_matches_pycocotools():
    rng, size = np.random.default_rng(0), (30, 40)
    for _ in range(50):
        rings = [make_polygon(rng, size).ravel() for _ in range(3)]
        raster = rasterize_shapes([Shape("crop", partial(encode_polygons, rings))], size, has_z_order=False)
        np.testing.assert_array_equal(
            raster.codes, coco_mask.decode(coco_mask.merge(coco_mask.frPyObjects(rings, *size)))
        )
