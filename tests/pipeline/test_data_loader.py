from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf

from agriseg_tf.camera import Camera
from agriseg_tf.classes import VOID, ClassSet
from agriseg_tf.data import Dataset, Frame
from agriseg_tf.data.sample import ArrayRole, TrainingTarget
from agriseg_tf.pipeline import augmentation
from agriseg_tf.pipeline.crop_sampler import SamplingConfig, compute_repeat_factors
from agriseg_tf.pipeline.data_loader import DataLoader, build_ordered_batches, build_shuffled_batches
from agriseg_tf.pipeline.preprocessing import LazyBatch, Stage
from agriseg_tf.pipeline.provenance import Provenance, get_provenance
from agriseg_tf.pipeline.transforms import crop_array
from agriseg_tf.resizing import WorkingSize, resize_images

CLASSES = ClassSet.from_names(["a", "b"])
BLOCK_MASK = np.random.default_rng(0).integers(0, 2, (4, 6), np.uint8).repeat(24, 0).repeat(24, 1)
WORKING_SIZE = WorkingSize(96 * 144, 4)


def read_sample(frame, rng=None):
    return {"images": frame.image(), "mask": frame.mask()}


def create_numbered_frames(sizes):
    images = [np.full((*size, 3), index, np.uint8) for index, size in enumerate(sizes)]
    masks = [np.zeros(size, np.uint8) for size in sizes]
    return Dataset.from_arrays(CLASSES, train=(images, masks)).frames("train")


def list_frame_numbers(batches):
    return [inputs["images"][:, 0, 0, 0].numpy().tolist() for inputs, _ in batches]


def draw_batch(frames, sampling, stages=()):
    loader = DataLoader(CLASSES, stages, (), WORKING_SIZE, sampling, 24)
    return next(iter(loader.build_training_batches(Dataset(CLASSES, {"train": frames}), None, lambda: [0])))


def create_block_frame(image):
    return Frame.from_readers("blocks", lambda: image, lambda: BLOCK_MASK)


def test_ordered_batches_contain_each_frame_once_and_split_where_the_size_changes():
    frames = create_numbered_frames([(4, 6)] * 4 + [(6, 4)] + [(4, 6)] * 2)
    assert list_frame_numbers(build_ordered_batches(frames, read_sample, 3)) == [[0, 1, 2], [3], [4], [5, 6]]


def test_shuffled_batches_cover_every_frame_and_follow_the_seed():
    seed = [0]
    batches = build_shuffled_batches(create_numbered_frames([(2, 2)] * 6), read_sample, 12, 3, lambda: seed)
    first_order = list_frame_numbers(batches)
    assert sorted(np.ravel(first_order)) == sorted([*range(6)] * 2)
    assert list_frame_numbers(batches) == first_order
    seed[0] = 1
    assert list_frame_numbers(batches) != first_order


def test_frame_with_a_rare_class_is_repeated():
    images = [np.full((2, 2, 3), index, np.uint8) for index in range(9)]
    masks = [np.full((2, 2), index == 4, np.uint8) for index in range(9)]
    data = Dataset.from_arrays(ClassSet.from_names(["grass", "puddle", "absent"]), train=(images, masks))
    assert compute_repeat_factors(data.frames("train"), 3).tolist() == [1, 1, 1, 1, 3, 1, 1, 1, 1]


@pytest.mark.parametrize(
    ("role", "padding"),
    [(ArrayRole.IMAGE, 120), (ArrayRole.FEATURES, 0), (ArrayRole.MASK, VOID), (ArrayRole.ALLOWED_CLASSES, 1)],
)
@pytest.mark.parametrize("channel_count", [1, 9])
def test_padding_depends_on_the_role_and_not_on_the_dtype_or_shape(role, padding, channel_count):
    array = np.full((8, 8, channel_count), 7, np.uint8)
    window = crop_array(array, role, np.array([-0.5, 0]), np.ones(2), np.array([4, 4]))
    assert window.shape == (4, 4, channel_count) and window[:, 0, -1].tolist() == [padding, padding, 7, 7]


@pytest.mark.parametrize("zoom_range", [None, (0.75, 1.5)])
def test_all_arrays_of_a_sample_stay_aligned(zoom_range):
    one_hot = np.eye(2, dtype=np.uint8)[BLOCK_MASK]
    targets = {
        "teacher": TrainingTarget(ArrayRole.SOFT_LABELS, lambda: np.float16(one_hot[::2, ::2])),
        "allowed_classes": TrainingTarget(ArrayRole.ALLOWED_CLASSES, lambda: one_hot),
    }
    frame = replace(create_block_frame(np.dstack([BLOCK_MASK * 255] * 3)), targets=targets)
    stage = Stage(("features",), lambda images: resize_images(images, (24, 36)), is_cached=True)
    sampling = SamplingConfig(("features",), crop_size=(48, 48), stride=4, zoom_range=zoom_range, max_views=6)
    inputs, masks = draw_batch([frame], sampling, [stage])
    for name, threshold in {"pixels": 127, "features": 127, "teacher": 0.5, "allowed_classes": 0.5}.items():
        is_class_b = resize_images(inputs[name], (12, 12)).numpy()[..., 1] > threshold
        assert np.mean(is_class_b == (masks == 1)) > 0.96
    assert len({crop.tobytes() for crop in masks.numpy()}) > 12


def test_frame_without_a_target_gets_a_neutral_one():
    frame = create_block_frame(np.zeros((96, 144, 3), np.uint8))
    only_a = TrainingTarget(ArrayRole.ALLOWED_CLASSES, lambda: np.uint8([[[1, 0]]]))
    frames = [frame, replace(frame, targets={"allowed_classes": only_a})]
    allowed = draw_batch(frames, SamplingConfig(crop_size=(48, 48), stride=4))[0]["allowed_classes"].numpy()
    assert allowed[..., 0].all() and sorted(allowed[:, 5, 5, 1]) == [0] * 12 + [1] * 12


@pytest.mark.parametrize(("dtype", "maximum"), [(np.uint16, 40_000), (np.float32, 0.8)])
@pytest.mark.parametrize("band_count", [1, 4, 5])
def test_images_keep_their_dtype_and_bands(dtype, maximum, band_count):
    image = np.dstack([BLOCK_MASK * float(maximum)] * band_count).astype(dtype)
    sampling = SamplingConfig(crop_size=(48, 48), zoom_range=(0.75, 1.5), color_jitter=True)
    inputs, masks = draw_batch([create_block_frame(image)], sampling)
    assert (inputs["pixels"].dtype, inputs["pixels"].shape) == (dtype, (24, 48, 48, band_count))
    assert np.mean((inputs["pixels"].numpy()[..., -1] > maximum / 2) == (masks == 1)) > 0.96


def test_provenance_is_in_the_batches_and_survives_serialization(tmp_path):
    camera = Camera((4, 6), (6.0, 6.0), (3.0, 2.0), (0.01, 0.0, 0.0, 0.0))
    frames = create_numbered_frames([(4, 6)] * 3)
    loader = DataLoader(CLASSES, (), (), WORKING_SIZE, SamplingConfig(), 2)
    loader.build_frame_batches(Dataset(CLASSES, {"val": frames}, camera=camera), "val", 2).save(str(tmp_path))
    image_keys = {frame.image_key for frame in frames}
    assert get_provenance(tf.data.Dataset.load(str(tmp_path)).skip(1)) == Provenance(
        image_keys, camera, True, (4, 6)
    )
    assert get_provenance(np.stack([frame.image() for frame in frames])) == Provenance(
        image_keys, None, False
    )


def test_stage_runs_only_for_missing_entries():
    stages = [Stage(("doubled",), lambda x: 2 * x), Stage(("incremented",), lambda x: x + 1, ("doubled",))]
    assert LazyBatch(stages, {"images": 3})["incremented"] == 7
    assert LazyBatch(stages, {"doubled": 10})["incremented"] == 11


def test_crops_oversample_a_rare_class():
    mask = np.zeros((200, 200), np.uint8)
    mask[10:14, 180:184] = 1
    rng = np.random.default_rng(0)
    corners = [
        augmentation.sample_crop_corner(mask, (40, 40), np.array([1.0, 20.0]), rng).astype(int)
        for _ in range(200)
    ]
    assert np.mean([mask[y : y + 40, x : x + 40].any() for y, x in corners]) > 0.35
