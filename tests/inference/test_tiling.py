"""Tiling and blending, with a NumPy network."""

import numpy as np
import pytest

from agriseg_tf.inference import tiling
from agriseg_tf.inference.tiling import TileAxis, TiledLabeler
from tests.helpers.raster_factory import BrightestBandNetwork


def create_scene(size, block_length=1, seed=0):
    labels = np.random.default_rng(seed).integers(0, 3, size, np.uint8)
    labels = labels.repeat(block_length, 0).repeat(block_length, 1)
    return np.eye(3, dtype=np.uint8)[labels] * 200, labels


@pytest.mark.parametrize("size", [(1, 1), (3, 400), (56, 64), (57, 65), (108, 124), (211, 333)])
@pytest.mark.parametrize("max_row_bytes", [1, 1 << 30])
def test_regions_cover_the_image_once_and_weights_sum_to_one(size, max_row_bytes, monkeypatch):
    monkeypatch.setattr(tiling, "_MAX_ROW_PIXEL_BYTES", max_row_bytes)
    (image, expected), network, write_counts = create_scene(size), BrightestBandNetwork(), np.zeros(size)
    for region, labels in TiledLabeler(network, size).label_regions(
        lambda region: (image[region], np.ones(expected[region].shape, bool))
    ):
        np.testing.assert_array_equal(labels, expected[region])
        write_counts[region] += 1
    assert (write_counts == 1).all()
    for terms in network.solved_terms:
        np.testing.assert_allclose(terms["weights"], 1, atol=1e-6)


@pytest.mark.parametrize("scale", [0.25, 0.61, 1.7, 3])
def test_scaled_labels_align_with_the_image(scale):
    image, expected = create_scene((9, 13), block_length=24)
    labels = TiledLabeler(BrightestBandNetwork(), expected.shape, scale).label_array(image)
    assert (labels == expected).mean() > 0.93
    np.testing.assert_array_equal(labels[12::24, 12::24], expected[12::24, 12::24])


def test_disagreement_between_tiles_is_cross_faded():
    class AlternatingNetwork(BrightestBandNetwork):
        def compute_terms(self, tile):
            return {"unary": super().compute_terms(tile)["unary"] + len(self.tiles) % 2}

    network = AlternatingNetwork((8, 224))
    TiledLabeler(network, (8, 800)).label_array(np.zeros((8, 800, 3), np.uint8))
    steps = [np.abs(np.diff(terms["unary"], axis=1)).max() for terms in network.solved_terms]
    assert 0 < max(steps) < 0.1


def test_invalid_pixels_are_void_and_never_reach_the_network():
    image, expected = create_scene((300, 300))
    image, is_valid = image.astype(np.float32), np.zeros((300, 300), bool)
    is_valid[70:90, 110:140] = True
    image[~is_valid], expected[~is_valid] = np.nan, 255
    network = BrightestBandNetwork()
    for region, labels in TiledLabeler(network, (300, 300)).label_regions(
        lambda region: (image[region], is_valid[region])
    ):
        np.testing.assert_array_equal(labels, expected[region])
    assert len(network.tiles) == 2 and np.isfinite(network.tiles).all()


def test_balanced_tiles_need_no_more_tiles_and_little_padding():
    for length in range(1800, 9000, 97):
        axis = TileAxis(length, 1, 896, 32)
        balanced = TileAxis(length, 1, axis.get_balanced_tile_length(), 32)
        assert balanced.tile_count <= axis.tile_count
        assert 0 <= balanced.get_tile_span(balanced.tile_count - 1).stop - length < 33 * balanced.tile_count


@pytest.mark.parametrize("band_count", [1, 5])
def test_any_number_of_float_bands_is_scaled(band_count):
    image = np.broadcast_to(np.arange(band_count, dtype=np.float32), (150, 170, band_count)).copy()
    network = BrightestBandNetwork()
    labels = TiledLabeler(network, (150, 170), 0.6, 4 * band_count).label_array(image)
    assert (labels == band_count - 1).all() and network.tiles[0].shape == (56, 64, band_count)
