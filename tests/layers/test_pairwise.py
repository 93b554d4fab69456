"""The layers that produce pairwise costs."""

import numpy as np

from agriseg_tf import layers


def test_contrast_is_nonzero_only_across_color_changes():
    pixels = np.zeros((1, 4, 6, 3), np.float32)
    pixels[:, 2:, 4:] = 90
    crossing = layers.Contrast(2)(pixels).numpy()[0] > 0
    assert np.argwhere(crossing).tolist() == [[0, 2, 1], [1, 1, 0]]


def test_metric_tables_are_metric_for_any_weights():
    layer = layers.MetricTables(5, 3)
    layer.logits.assign(np.random.default_rng(0).normal(0, 1, (3, 5, 5)))
    tables = layer().numpy()
    np.testing.assert_array_equal(tables, tables.transpose(0, 2, 1))
    assert not tables[:, range(5), range(5)].any()
    assert (tables[:, :, None, :] <= tables[:, :, :, None] + tables[:, None, :, :]).all()
