from dataclasses import replace

import numpy as np

from agriseg_tf.classes import VOID, ClassSet
from agriseg_tf.data import Dataset, load
from agriseg_tf.data.importers import import_dataset


def test_explicit_void_in_a_sparse_mask_stays_void(tmp_path):
    mask = np.full((20, 30), VOID, np.uint8)
    mask[15, :2] = 0, 1
    waiting = (mask == VOID) & (np.arange(20) >= 5)[:, None]
    data = Dataset.from_arrays(ClassSet.from_names(["soil", "crop"]), train=([np.dstack([mask] * 3)], [mask]))
    answered = replace(data.frames("train")[0], read_unlabelled=lambda: waiting)
    replace(data, splits={"train": [answered]}).save(tmp_path / "answers")

    import_dataset(tmp_path / "answers", tmp_path / "out")
    np.testing.assert_array_equal(load(tmp_path / "out").frames("train")[0].get_unlabelled_pixels(), waiting)
