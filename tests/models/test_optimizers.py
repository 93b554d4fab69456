"""The default optimizers."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from agriseg_tf.models.optimizers import AnnealedAdam, AnnealedMuon, orthogonalize_matrix


def test_annealed_adam_equals_adam_until_scheduled_and_then_anneals():
    def record_updates(optimizer):
        weight, values = keras.Variable([0.0]), []
        for number in range(50):
            optimizer.apply([tf.constant([1.0 + number % 2])], [weight])
            values.append(weight.numpy()[0])
        return -np.diff(values, prepend=0)

    adam_updates, scheduled = record_updates(keras.optimizers.Adam(0.1)), AnnealedAdam(0.1)
    np.testing.assert_allclose(record_updates(AnnealedAdam(0.1)), adam_updates, rtol=1e-3)
    scheduled.set_schedule(50)
    np.testing.assert_allclose(
        (record_updates(scheduled) / adam_updates)[[0, 1, 24, 49]], [0.5, 1, 0.51, 0.01], atol=0.01
    )


@pytest.mark.parametrize("shape", [(16, 16), (24, 200), (200, 24)])
@pytest.mark.parametrize("size", [1e-6, 1, 1e6])
def test_orthogonalization_keeps_singular_vectors_and_equalizes_singular_values(shape, size):
    left, _, right = np.linalg.svd(np.random.default_rng(0).normal(size=shape), full_matrices=False)
    values = size * np.geomspace(1, 0.03, min(shape))
    singular_values = (
        left.T @ orthogonalize_matrix(tf.constant(left * values @ right, tf.float32), 2.0).numpy() @ right.T
    )
    np.testing.assert_allclose(singular_values, np.diag(singular_values.diagonal()), atol=0.01)
    assert singular_values.diagonal().min() > 1.3 and singular_values.diagonal().max() < 2.5


def test_muon_updates_only_large_kernels_and_ignores_zero_gradients():
    rng, shapes = np.random.default_rng(0), [(3, 3, 8, 16), (3, 3, 32, 1), (32,), (1, 1, 16, 16)]
    gradients = [tf.constant(rng.normal(size=shape) * (shape != shapes[-1]), tf.float32) for shape in shapes]

    def apply_one_step(optimizer):
        weights = [keras.Variable(np.zeros(shape, np.float32)) for shape in shapes]
        optimizer.apply(gradients, weights)
        return [weight.numpy() for weight in weights]

    (kernel, *others), (_, *adam_results) = (
        apply_one_step(AnnealedMuon(0.1)),
        apply_one_step(AnnealedAdam(0.1)),
    )
    for actual, expected in zip(others, adam_results, strict=True):
        np.testing.assert_array_equal(actual, expected)
    assert not others[-1].any() and (kernel * gradients[0]).numpy().sum() < 0
    assert np.sqrt(np.mean(kernel**2)) == pytest.approx(0.03, rel=0.25)


def test_muon_accumulates_momentum_in_the_first_moment():
    kernels = [keras.Variable(np.zeros((1, 1, 16, 16), np.float32)) for _ in range(2)]
    optimizer = AnnealedMuon(0.1)
    for _ in range(2):
        optimizer.apply([tf.fill((1, 1, 16, 16), value) for value in (1.0, 2.0)], kernels)
    moments = [variable.numpy().mean() for variable in optimizer.variables[3:]]
    assert moments == pytest.approx([0.19, 0, 0.38, 0])
