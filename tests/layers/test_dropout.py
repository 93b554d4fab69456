"""Stateless channel dropout."""

import numpy as np

import agriseg_tf as ag


def test_channel_dropout_is_independent_of_the_batch_and_inactive_in_inference():
    x, drop = np.float32(np.random.default_rng(0).uniform(1, 2, (3, 4, 4, 1000))), ag.layers.DropChannels(0.2)
    gains = drop(x, training=True).numpy() / x
    np.testing.assert_allclose(gains, np.broadcast_to(gains[:, :1, :1], x.shape), rtol=1e-5)
    np.testing.assert_allclose([(gains == 0).mean(), gains.mean()], [0.2, 1], atol=0.03)
    assert ((gains[0] == 0) != (gains[1] == 0)).any()
    np.testing.assert_array_equal(drop(x[2:], training=True), drop(x, training=True)[2:])
    np.testing.assert_array_equal(drop(x), x)
