import cv2
import numpy as np
import pytest

from agriseg_tf.classes import ClassSet
from agriseg_tf.data import write_image
from agriseg_tf.labeling import AnnotationStore, encoder_loader
from tests.labeling.server_client import FRAME_SIZE, ServerClient


class MockFeatureEncoder:
    """Replaces DINOv2, which needs a download."""

    def compute_features(self, image):
        return cv2.resize(image, (40, 30), interpolation=cv2.INTER_AREA) - 128.0


@pytest.fixture(autouse=True)
def mock_encoder(monkeypatch, tmp_path):
    monkeypatch.setenv("AGRISEG_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(encoder_loader, "FeatureEncoder", MockFeatureEncoder)


@pytest.fixture
def classes():
    return ClassSet.from_names(["sky", "crop", "<b>soil</b>"])


@pytest.fixture
def ground_truth():
    """Sky in the top 40 rows. Below it, soil in columns 50 to 109 and crop on both sides."""
    mask = np.ones(FRAME_SIZE, np.uint8)
    mask[:, 50:110] = 2
    mask[:40] = 0
    return mask


@pytest.fixture
def make_image(ground_truth):
    def make(seed=0):
        colors = np.array([[150, 200, 245], [60, 150, 40], [120, 80, 50]])
        noise = np.random.default_rng(seed).integers(-6, 7, (*FRAME_SIZE, 3))
        return (colors[ground_truth] + noise).astype(np.uint8)

    return make


@pytest.fixture
def root(tmp_path, make_image):
    """A directory of three frames, as `agriseg frames` writes it."""
    for index in range(3):
        write_image(tmp_path / f"frames/images/drive_{index}.png", make_image(index))
    return tmp_path / "frames"


@pytest.fixture
def start_server(root, classes):
    clients = []

    def start(classes=classes, directory=root, **options):
        clients.append(ServerClient(AnnotationStore(directory, classes), **options))
        return clients[-1]

    yield start
    for client in clients:
        client.stop_server()


@pytest.fixture
def open_tab(browser):
    """Opens a URL in a tab. Tabs with the same `profile` share browser storage."""
    from tests.labeling.browser_tab import BrowserTab

    contexts, errors = {}, []

    def open_url(url, profile=0, viewport=(1000, 640), before_load=None):
        if profile not in contexts:
            context = browser.new_context(viewport=dict(zip(("width", "height"), viewport, strict=True)))
            context.on("weberror", lambda error: errors.append(error.error))
            context.on("request", lambda request: "//127.0.0.1:" in request.url or errors.append(request.url))
            contexts[profile] = context
        return BrowserTab(contexts[profile], url, before_load)

    yield open_url
    for context in contexts.values():
        context.close()
    assert not errors


@pytest.fixture
def open_editor(open_tab):
    """Opens the painting page, and waits until its frame can be painted."""

    def open_url(url, **options):
        tab = open_tab(url, **options)
        tab.wait_for_editor()
        return tab

    return open_url
