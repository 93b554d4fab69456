"""Model files of earlier releases. scripts/store_models.py adds a directory of them; never change one."""

import lzma
from pathlib import Path

import numpy as np
import pytest

import agriseg_tf as ag

STORED = Path(__file__).parents[1] / "stored"
FILES = sorted(STORED.glob("v*/models/*.keras.xz"))


def test_every_family_has_a_stored_file():
    assert len(FILES) >= len(ag.models.FAMILIES)


@pytest.mark.parametrize("stored", FILES, ids=lambda path: f"{path.parts[-3]}-{path.name}")
@pytest.mark.slow
def test_stored_model_loads_and_reproduces_its_outputs(stored, tmp_path):
    (tmp_path / "m.keras").write_bytes(lzma.decompress(stored.read_bytes()))
    expected = dict(np.load(stored.with_name(stored.name.replace(".keras.xz", ".npz"))))
    model, images = ag.models.load(tmp_path / "m.keras"), expected.pop("images")
    outputs = model(images)
    for name, values in expected.items():
        assert np.isfinite(values).all() and np.ptp(values) > 0
        np.testing.assert_allclose(outputs[name], values, atol=5e-3 * np.abs(values).max())

    version, model_name = stored.parts[-3], stored.name.removesuffix(".keras.xz")
    expected = np.load(STORED / f"{version}-predictions" / f"{model_name}.npz")
    model.set_class_bias(dict(zip(model.classes.names, expected["bias"].tolist(), strict=True)))
    outputs = model(images)
    postprocessor = model.create_postprocessor(outputs)
    np.testing.assert_array_equal(postprocessor.compute_labels(images.shape[1:3]), expected["labels"])
    np.testing.assert_allclose(postprocessor.compute_grid_scores(), expected["scores"], atol=0.02)
    if "tables" in expected:
        np.testing.assert_allclose(
            outputs["tables"], expected["tables"], atol=5e-3 * np.abs(expected["tables"]).max()
        )
