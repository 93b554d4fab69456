"""Resizing of images and labels on the way into and out of a model's grid."""

import numpy as np
import tensorflow as tf

from agriseg_tf.inference.postprocessing import Postprocessor
from agriseg_tf.resizing import fit_size_to_area, resize_images, resize_labels


def test_working_size_keeps_aspect_ratio_for_static_and_dynamic_shapes():
    assert fit_size_to_area((1080, 1920), 256 * 512, 32) == (256, 480)
    assert fit_size_to_area(tf.constant([4000, 3000]), 504 * 672, 14).numpy().tolist() == [672, 504]


def test_downscaling_averages_pixels_and_labels_use_nearest_neighbor():
    stripes = np.tile(np.float32([0, 255, 0]), (1, 30, 10))[..., None].repeat(3, -1)
    np.testing.assert_allclose(resize_images(tf.constant(stripes), (10, 10)), 85, rtol=1e-5)
    labels = tf.random.uniform((2, 7, 9), 0, 99, tf.int32)
    for size in ((3, 4), (20, 31)):
        expected = tf.image.resize(labels[..., None], size, "nearest")[..., 0]
        np.testing.assert_array_equal(resize_labels(labels, size), expected)


def test_upsampling_keeps_node_labels_and_places_boundaries_by_unaries():
    unary = tf.constant([[[[0.0, 9], [1, 0], [0, 7], [1, 0]]]])
    labels = tf.constant([[[0, 0, 0, 1]]])
    assert Postprocessor(unary, labels).compute_labels((1, 4)).numpy().tolist() == [[[0, 0, 0, 1]]]
    assert Postprocessor(unary, labels).compute_labels((1, 16)).numpy().tolist() == [[[0] * 13 + [1] * 3]]


def test_upsampling_adds_no_third_class_between_two_nodes():
    unary = tf.constant([[[[0.0, 9, 1], [9, 0, 1]]]])
    assert Postprocessor(unary, tf.constant([[[0, 1]]])).compute_labels((1, 8)).numpy().tolist() == [
        [[0] * 4 + [1] * 4]
    ]
