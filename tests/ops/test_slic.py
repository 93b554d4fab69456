import numpy as np
import pytest
import tensorflow as tf
from skimage import data, measure
from skimage.segmentation import slic

from agriseg_tf import ops
from benchmarks.slic import compute_achievable_accuracy, compute_boundary_recall


@pytest.fixture(scope="module")
def sample_image():
    return data.astronaut()[::3, ::2]


def segment_image(image, count, **options):
    return ops.superpixels(image[None], count, **options).numpy()[0]


def assert_valid_regions(regions, count):
    ids, first_indices = np.unique(regions, return_index=True)
    assert ids.tolist() == list(range(len(ids))) and len(ids) <= count
    assert np.all(np.diff(first_indices) > 0)
    assert measure.label(regions, background=-1, connectivity=1).max() == len(ids)


@pytest.mark.parametrize("count", [1, 7, 100, 2000])
def test_natural_image_gets_nearly_the_requested_region_count(sample_image, count):
    regions = segment_image(sample_image, count)
    assert_valid_regions(regions, count)
    assert regions.max() + 1 >= 0.8 * count


@pytest.mark.parametrize("size", [(1, 1), (1, 50), (50, 1), (2, 3), (37, 41)])
@pytest.mark.parametrize("count", [1, 12, 2**40])
def test_flat_noisy_and_tiny_images(size, count):
    for image in (np.full((*size, 3), 90), np.random.default_rng(0).integers(256, size=(*size, 3))):
        assert_valid_regions(segment_image(image, count), count)


def test_uniform_image_is_divided_into_equal_cells():
    assert np.bincount(segment_image(np.zeros((24, 32, 3)), 48).ravel()).tolist() == [16] * 48


def test_fine_texture_does_not_become_one_region():
    regions = segment_image(np.random.default_rng(0).integers(256, size=(120, 120, 3)), 36)
    assert np.bincount(regions.ravel()).max() < regions.size / 4


def test_no_region_crosses_a_strong_edge():
    y, x = np.mgrid[:90, :120]
    disc = ((y - 40) ** 2 + (x - 55) ** 2 < 30**2).astype(int)
    regions = segment_image(np.array([[40, 120, 30], [150, 90, 40]])[disc], 60)
    assert compute_achievable_accuracy(regions, disc) == 1


def test_result_is_independent_of_batch_dtype_and_tracing(sample_image):
    batch = np.stack([sample_image, sample_image[::-1], sample_image])
    unbatched = [segment_image(image, 150) for image in batch]
    spec = tf.TensorSpec((None, *sample_image.shape)), tf.TensorSpec((), tf.int32)
    traced = tf.function(ops.superpixels).get_concrete_function(*spec)
    assert traced.output_shapes.as_list() == [None, *sample_image.shape[:2]]
    np.testing.assert_array_equal(traced(tf.constant(batch + 0.25, tf.float32), tf.constant(150)), unbatched)
    assert ops.superpixels(batch[:0], 150).shape == (0, *sample_image.shape[:2])


def test_values_out_of_range_are_clipped(sample_image):
    stretched = sample_image * 3.0 - 200
    np.testing.assert_array_equal(segment_image(stretched, 50), segment_image(stretched.clip(0, 255), 50))


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("images", {"images": np.zeros((4, 4, 3))}),
        ("images", {"images": np.zeros((1, 4, 4, 1))}),
        ("images", {"images": np.full((1, 4, 4, 3), np.nan)}),
        ("images", {"images": np.full((1, 4, 4, 3), -np.inf)}),
        ("count", {"count": 0}),
        ("count", {"count": 2.5}),
        ("count", {"count": [3, 4]}),
        ("compactness", {"compactness": 0.0}),
        ("compactness", {"compactness": float("nan")}),
        ("iterations", {"iterations": 0}),
    ],
)
def test_invalid_input_is_rejected_with_the_argument_name(name, overrides):
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"^{name} "):
        ops.superpixels(**{"images": np.zeros((1, 4, 4, 3)), "count": 4} | overrides)


def test_quality_matches_scikit_image(real_data):
    from agriseg_tf.classes import ClassSet
    from agriseg_tf.data import read_image, read_mask

    root, differences = real_data / "camvid", []
    for path in sorted((root / "val/images").iterdir())[::40]:
        image = read_image(path)
        mask = read_mask(root / f"val/masks/{path.stem}.png", ClassSet.read(root / "classes.csv"))
        baseline = slic(image, 600, start_label=0)
        actual = segment_image(image, baseline.max() + 1)
        differences.append(
            [
                score(actual, mask) - score(baseline, mask)
                for score in (compute_boundary_recall, compute_achievable_accuracy)
            ]
        )
    assert np.all(np.mean(differences, 0) > -0.01)
