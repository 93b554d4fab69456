"""The labeling pages of a dataset with named bands."""

import cv2
import numpy as np
import pytest

from agriseg_tf import models
from agriseg_tf.data import load
from agriseg_tf.labeling.annotation_store import UNLABELED
from tests.labeling.server_client import wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def root(tmp_path, make_image):
    (directory := tmp_path / "frames/images").mkdir(parents=True)
    for index in range(2):
        for channel, band in enumerate(("red", "nir")):
            cv2.imwrite(
                directory / f"drive_{index}_{band}.png", make_image(index)[..., channel] * np.uint16(16)
            )
    (tmp_path / "frames/bands.csv").write_text("name,pattern\nnir,*_nir.png\nred,*_red.png\n")
    return tmp_path / "frames"


def test_page_states_the_view(start_server, open_editor):
    tab = open_editor(start_server().url)
    tab.expect_element("band-view").to_have_text(
        "Pictures show the band red as red, nir as green and red as blue."
    )


def test_model_with_bands_proposes_labels(start_server, root, classes):
    model = models.Softmax(
        classes, backbone="paper", image_size=(16, 16), bands=load(root, classes=classes).bands
    )
    model.set_class_bias({"crop": 50})
    client = start_server(model=model)
    client.fetch_map(0)
    assert wait_until(lambda: (client.fetch_map(0, "proposal") == 1).all())
    assert (client.fetch_map(0) == UNLABELED).all()
