import numpy as np
import pytest
import tensorflow as tf

from agriseg_tf.errors import UsageError
from agriseg_tf.inference.refinement import refine


def create_scene(height, width, classes=3, stride=4, noise=3):
    """Return an image of a disc and a stripe, coarse probabilities with about 25% errors, and the mask."""
    rng = np.random.default_rng(0)
    y, x = np.indices((height, width)) / np.reshape([height, width], (2, 1, 1))
    mask = np.where(np.hypot(y - 0.4, x - 0.4) < 0.27, 1, (classes - 1) * (x > 0.83))
    image = np.uint8([[60, 140, 60], [150, 110, 70], [120, 170, 230]])[mask.clip(max=2)]
    image = np.uint8(np.clip(image + rng.normal(0, noise, image.shape), 0, 255))
    coarse = mask[stride // 2 :: stride, stride // 2 :: stride]
    logits = (
        1.5 * np.eye(classes)[coarse]
        + rng.normal(size=(*coarse.shape, classes))
        - 9 * ~np.isin(range(classes), mask)
    )
    return image, tf.nn.softmax(np.float32(logits)).numpy(), mask


@pytest.mark.parametrize(
    "options",
    [(64, 96), (64, 96, 3, 1, 20), (64, 96, 150), (501, 643, 3, 8), (301, 403, 11, 1)],
    ids=["small", "noisy", "classes", "large", "fine scores of many classes"],
)
def test_specks_are_removed_and_boundaries_follow_the_image(options):
    image, probabilities, mask = create_scene(*options)
    labels = refine(image, probabilities)
    assert labels.dtype == tf.int32 and np.mean(labels == mask) > 0.997


def test_batch_matches_single_frames_also_when_traced():
    image, probabilities, _ = create_scene(32, 48)
    images, batch = np.stack([image, image[::-1]]), np.stack([probabilities, probabilities[::-1]])
    expected = [refine(*frame) for frame in zip(images, batch, strict=True)]
    np.testing.assert_array_equal(refine(np.float32(images), tf.constant(batch)), expected)
    np.testing.assert_array_equal(tf.function(refine, autograph=False)(images, batch), expected)
    assert refine(images[:0], batch[:0]).shape == (0, 32, 48)


def test_zero_strength_gives_the_argmax():
    image, probabilities, _ = create_scene(32, 48, stride=1)
    np.testing.assert_array_equal(refine(image, probabilities, strength=0), probabilities.argmax(-1))


def test_known_pixels_keep_their_labels_and_decide_their_regions():
    image, _, mask = create_scene(301, 403)
    known = np.full(mask.shape, 255)
    for position in (120, 160), (290, 20), (100, 390):
        known[position] = mask[position]
    known[200, 300:302] = 1, 2
    labels = refine(image, np.full((1, 1, 3), 1 / 3), known=known).numpy()
    np.testing.assert_array_equal(labels[known != 255], known[known != 255])
    weak_probabilities = 1 / 3 + 0.01 * (np.eye(3)[mask] - 1 / 3)
    assert np.mean(refine(image, weak_probabilities, known=known) == mask) > 0.99
    assert not refine(image, np.float32([[[1, 0]]])).numpy().any()


IMAGE, PROBABILITIES, MASK = create_scene(32, 48)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"images": IMAGE / 255}, "Images must run from 0 to 255"),
        ({"images": IMAGE * np.nan}, "`images` hold NaN"),
        ({"images": IMAGE[..., :2]}, "must be RGB"),
        ({"images": IMAGE[None]}, "`probabilities` have shape"),
        ({"probabilities": np.log(PROBABILITIES)}, "Apply a softmax"),
        ({"probabilities": PROBABILITIES * np.nan}, "`probabilities` run from nan"),
        ({"probabilities": PROBABILITIES.transpose(2, 0, 1)}, "classes first"),
        ({"known": MASK[1:]}, "`known` has shape"),
        ({"known": MASK + 1}, "from 0 to 2"),
        ({"strength": -1}, "`strength` is -1"),
    ],
)
def test_invalid_input_is_rejected_by_name(change, message):
    with pytest.raises(UsageError, match=message):
        refine(**{"images": IMAGE, "probabilities": PROBABILITIES} | change)
