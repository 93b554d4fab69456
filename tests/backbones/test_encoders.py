"""The expected values come from the reference implementations, run on `create_test_image()` with PyTorch 2.13.

DINOv2: `transformers` 5.27 `Dinov2Model`, hidden states 4 and 12 through `layer_norm`.
MobileNet: `timm` 1.0.32, the output of `blocks[:4]`. MobileNetV3: `timm` 1.1.0, that of `blocks[:6]`.
"""

import shutil

import numpy as np
import pytest
import tensorflow as tf
from safetensors.numpy import save_file
from skimage import data

from agriseg_tf.backbones import DinoV2, MobileNet, MobileNetV3
from agriseg_tf.errors import DataError


def create_test_image():
    y, x = np.mgrid[:70, :98]
    channels = 127 + 127 * np.sin(x / 5 + y / 9), (x * 7 + y * 13) % 256, 255 * ((x // 10 + y // 8) % 2)
    return np.stack(channels, -1)[None].astype(np.float32)


@pytest.mark.slow
def test_dinov2_matches_transformers_at_any_batch_size(hub_weights):
    encoder = DinoV2.pretrained(taps=(4, 12))
    features = encoder(create_test_image()).numpy()
    middle = [-0.6143, -0.4956, 0.1279, 0.2445, -0.9215, -0.3807, -0.126, -0.3688]
    corner = [-1.3677, 0.194, 2.2895, 1.9747, -0.2318, 1.5953, -0.1468, -0.5804]
    np.testing.assert_allclose(
        [features[0, 2, 3, ::96], features[0, 0, 6, 5::96]], [middle, corner], atol=1e-3
    )
    np.testing.assert_allclose(
        encoder(np.concatenate([0 * create_test_image(), create_test_image()]))[1], features[0], atol=1e-4
    )


@pytest.mark.slow
def test_tiled_attention_is_exact_for_one_tile_and_close_for_many(hub_weights):
    untiled, tiled = DinoV2.pretrained(taps=(3,)), DinoV2((3,), tiled=True)
    tiled.set_weights(untiled.get_weights())
    np.testing.assert_allclose(tiled(create_test_image()), untiled(create_test_image()), atol=1e-3)
    # 25 by 35 patches, which no tiles fit exactly.
    image = tf.image.resize(data.coffee()[None], (350, 490))
    features = tf.function(tiled, input_signature=[tf.TensorSpec((1, None, None, 3))])(image)
    similarity = np.mean(features * untiled(image), -1)
    assert 0.97 < similarity.mean() < 0.9999 and similarity.min() > 0.8


@pytest.mark.parametrize("tiled", [False, True])
@pytest.mark.slow
def test_bfloat16_features_are_close_to_float32(hub_weights, tiled):
    encoder = DinoV2((3,), tiled=tiled)
    encoder.load()
    image = tf.image.resize(data.coffee()[None], (182, 70))
    similarity = np.mean(encoder(image) * encoder(image, precision="bfloat16"), -1)
    assert similarity.min() > 0.995


@pytest.mark.slow
def test_mobilenet_from_local_directory_matches_timm(hub_weights, tmp_path):
    shutil.copy(hub_weights[1], tmp_path / "model.safetensors")
    features = MobileNet.pretrained(tmp_path)(create_test_image()[:, :64, :96])[-1]
    expected = [-6.837, -18.5291, 9.3852, 31.6371, -28.4649, -14.9499, -27.2379, 21.2595]
    np.testing.assert_allclose(features[0, 1, 2, ::16], expected, atol=2e-3)


@pytest.mark.slow
def test_mobilenet_v3_matches_timm(hub_weights):
    encoder = MobileNetV3()
    encoder.load()
    levels = encoder(create_test_image()[:, :64, :96])
    assert [level.shape[1] for level in levels] == [32, 16, 8, 4, 2]
    expected = [3.4703, 0.989, 2.193, 0.185, 4.5118, -2.7752, 1.1154, 3.3589]
    np.testing.assert_allclose(levels[-1][0, 1, 2, ::20], expected, atol=2e-3)


def test_weights_of_another_architecture_are_rejected(tmp_path):
    save_file({"x": np.zeros(3, np.float32)}, tmp_path / "model.safetensors")
    with pytest.raises(DataError, match="does not hold the weights of DINOv2"):
        DinoV2.pretrained(source=tmp_path)
