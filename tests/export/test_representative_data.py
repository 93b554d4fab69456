import cv2
import numpy as np

from agriseg_tf.camera import Camera
from agriseg_tf.classes import VOID, ClassSet
from agriseg_tf.data import Dataset
from agriseg_tf.export.representative_data import load_samples


def test_samples_are_raw_whether_or_not_they_were_undistorted(images):
    camera, image = Camera.load("gopro-hero3"), cv2.blur(images[0, :72], (3, 3))
    np.testing.assert_array_equal(load_samples([image], camera=camera)[0].image, image)
    (sample,) = load_samples([image], camera=camera, corrected=True)
    round_trip_error, double_correction_error = (
        np.abs(camera.undistort_image(frame) - image.astype(int)).mean() for frame in (sample.image, image)
    )
    assert 3 * round_trip_error < double_correction_error


def test_masks_are_mapped_by_name_and_aligned_with_the_undistorted_frame(images):
    camera, mask = Camera.load("gopro-hero3"), np.zeros((72, 128), np.uint8)
    mask[:, :30] = 1
    dataset = Dataset.from_arrays(ClassSet.from_names(["soil", "unknown"]), train=([images[0, :72]], [mask]))
    (sample,) = load_samples(dataset, ClassSet.from_names(["sky", "soil"]), camera)
    np.testing.assert_array_equal(sample.mask, np.where(camera.undistort_mask(mask), VOID, 1))
