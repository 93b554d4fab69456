"""Fuzz tests: an intact file is read correctly, and a mutated one is read or rejected, without a traceback."""

import base64
import io
import json
import math
import shutil
import zipfile
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask

from agriseg_tf import data
from agriseg_tf.camera import Camera
from agriseg_tf.classes import ClassSet
from agriseg_tf.data.frame_metadata import (
    FrameMetadata,
    read_frame_metadata,
    read_metadata_file,
    write_metadata_file,
)
from agriseg_tf.data.importers import import_dataset
from agriseg_tf.data.masks import write_ids
from agriseg_tf.data.sparse_masks import UNLABELLED_CHUNK, encode_unlabelled_record
from agriseg_tf.errors import DataError, UsageError
from agriseg_tf.io.manifest import MANIFEST_PATH, OutputManifest
from agriseg_tf.io.output_directory import open_output
from agriseg_tf.mapping import join
from agriseg_tf.media import images
from tests.helpers.fuzzing import get_fuzz_iterations, mutate_bytes

GOPRO = Camera.load("gopro-hero3")
IMAGE = np.random.default_rng(0).integers(0, 256, (12, 16, 3), np.uint8)
IDS = np.tri(12, 16, dtype=np.uint8)
CLASSES_CSV = b"id,name,color\n0,soil,#6b4423\n1,crop,green\n255,void,\n"


def encode_image(pixels, image_format="PNG", **options):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, image_format, **options)
    return file.getvalue()


def create_labelme_annotation():
    shapes = [
        {"label": "crop", "shape_type": "polygon", "points": [[1, 1], [9, 1], [5, 9]]},
        {"label": "soil", "shape_type": "mask", "points": [[0, 0], [15, 11]]},
        *(
            {"label": shape_type, "shape_type": shape_type, "points": [[3, 3], [6, 5]]}
            for shape_type in ("circle", "rectangle", "line")
        ),
    ]
    shapes[1]["mask"] = base64.b64encode(encode_image(255 * IDS)).decode()
    return {"shapes": shapes, "imagePath": "a.png", "imageData": None, "imageHeight": 12, "imageWidth": 16}


def create_coco_annotation():
    rle_counts = coco_mask.encode(np.asfortranarray(IDS))["counts"].decode()
    segmentations = (
        [[1, 1, 9, 1, 5, 9]],
        {"size": [12, 16], "counts": rle_counts},
        {"size": [12, 16], "counts": [90, 102]},
        [],
    )
    return {
        "images": [{"id": 1, "file_name": "a.png", "height": 12, "width": 16}],
        "categories": [{"id": 1, "name": "crop", "color": [0, 200, 0], "supercategory": "plant"}],
        "annotations": [
            {"image_id": 1, "category_id": 1, "segmentation": segmentation, "bbox": [1, 1, 3, 3]}
            for segmentation in segmentations
        ],
    }


CVAT = b"""<?xml version="1.0" encoding="utf-8"?><annotations><meta><task><labels><label><name>crop</name>
<color>#00ff00</color></label></labels></task></meta><image name="a.png" height="12" width="16" subset="train">
<polygon label="crop" points="1,1;9,1;5,9" z_order="1"/><ellipse label="soil" cx="5" cy="5" rx="3" ry="2" rotation="9"/>
<mask label="soil" top="1" left="1" height="2" width="3" rle="1, 5"/></image>
<track label="crop"><box frame="0" xtl="1" ytl="1" xbr="4" ybr="4"/></track></annotations>"""
MASKS = {"masks/a.png": encode_image(IDS)}
EXPORTS = {
    "labelme": {"a.json": json.dumps(create_labelme_annotation()).encode()},
    "coco": {"train.json": json.dumps(create_coco_annotation()).encode()},
    "cvat": {"annotations.xml": CVAT},
    "yolo": {
        "labels/a.txt": b"0 0.1 0.1 0.9 0.1 0.5 0.9\n1 0.5 0.5 0.2 0.2\n",
        "data.yaml": b"names: [crop, soil]\n",
    },
    "classes": MASKS | {"classes.csv": CLASSES_CSV},
    "labelmap": MASKS | {"labelmap.txt": b"soil:0,0,0::\ncrop:1,1,1::\n"},
    "colours": MASKS | {"class_dict.csv": b"name,r,g,b\nsoil,0,0,0\ncrop,1,1,1\n"},
    "zip": MASKS,
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("export_format", EXPORTS)
def test_fuzzed_export_is_rejected_or_gives_a_loadable_dataset(tmp_path, export_format):
    source, files = tmp_path / "source", {}
    for name, content in (EXPORTS[export_format] | {"images/a.png": encode_image(IMAGE)}).items():
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_bytes(content)
        if name in EXPORTS[export_format]:
            files[source / name] = content
    if export_format == "zip":
        source = tmp_path / shutil.make_archive(tmp_path / "export", "zip", source)
        files = {source: source.read_bytes()}
    assert import_dataset(source, tmp_path / "out", unlabelled="void").frames == {"train": 1}
    assert len(data.load(tmp_path / "out").frames("train")) == 1
    for rng in get_fuzz_iterations(20):
        path = rng.choice(list(files))
        path.write_bytes(mutate_bytes(files[path], rng))
        with suppress(DataError, UsageError):
            import_dataset(source, tmp_path / "out", unlabelled="void", overwrite=True)
        try:
            data.load(tmp_path / "out")
        except DataError as error:
            # Only the user can resolve this ambiguity.
            assert "void or a second class" in str(error)
        path.write_bytes(files[path])


def test_empty_zip_file_is_rejected(tmp_path):
    zipfile.ZipFile(tmp_path / "a.zip", "w").close()
    with pytest.raises(DataError, match=r"a\.zip is empty"):
        import_dataset(tmp_path / "a.zip", tmp_path / "out")


def test_image_path_too_long_for_the_file_system_is_ignored(tmp_path):
    (tmp_path / "source").mkdir()
    (tmp_path / "source/a.png").write_bytes(encode_image(IMAGE))
    (tmp_path / "source/a.json").write_text(
        json.dumps(create_labelme_annotation() | {"imagePath": "x" * 300 + "/a.png"})
    )
    assert import_dataset(tmp_path / "source", tmp_path / "out", unlabelled="void").frames == {"train": 1}


def test_camera_without_a_valid_undistorted_view_is_rejected(tmp_path):
    Camera((1080, 1920), (865, 865), (959.5, 539.5), (1e8, 0, 0, 0)).write_file(tmp_path / "a.json")
    with pytest.raises(DataError, match=r"a\.json: Invalid camera intrinsics"):
        Camera.read_file(tmp_path / "a.json")


def test_fuzzed_class_list_round_trips_or_is_named(tmp_path):
    (path := tmp_path / "a.csv").write_bytes(CLASSES_CSV)
    assert list(ClassSet.read(path).names) == ["soil", "crop"]
    for rng in get_fuzz_iterations(100):
        path.write_bytes(mutate_bytes(CLASSES_CSV, rng))
        try:
            classes = ClassSet.read(path)
        except DataError as error:
            assert "a.csv" in str(error)
        else:
            classes.write(tmp_path / "b.csv")
            assert ClassSet.read(tmp_path / "b.csv") == classes


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_fuzzed_camera_file_is_usable_or_rejected(tmp_path):
    GOPRO.write_file(path := tmp_path / "camera.json")
    assert Camera.read_file(path) == GOPRO
    content = path.read_bytes()
    for rng in get_fuzz_iterations(60):
        path.write_bytes(mutate_bytes(content, rng))
        with suppress(DataError):
            camera = Camera.read_file(path)
            assert np.isfinite(camera.compute_undistortion_maps((9, 16))).all()
            assert 0 <= camera.retained_fraction <= 1.001


@pytest.mark.parametrize("storage", ["frames.json", "JPEG comment"])
def test_fuzzed_frame_metadata_round_trips_or_is_named(tmp_path, storage):
    expected = FrameMetadata("north/a.mp4", 1.5, "north/a", "0123", GOPRO)
    write_metadata_file(tmp_path, {"a": expected})
    json_content, prefix = (tmp_path / "frames.json").read_bytes(), b"agriseg "

    def write_and_read(transform):
        if storage == "frames.json":
            (tmp_path / "frames.json").write_bytes(transform(json_content))
            return read_metadata_file(tmp_path)
        comment = prefix + transform(expected.to_jpeg_comment().removeprefix(prefix))
        (tmp_path / "a.jpg").write_bytes(encode_image(IMAGE, "JPEG", comment=comment))
        return {"a": read_frame_metadata(tmp_path / "a.jpg", {})}

    assert write_and_read(bytes) == {"a": expected}
    for index, rng in enumerate(get_fuzz_iterations(100)):
        try:
            metadata_by_stem = write_and_read(partial(mutate_bytes, rng=rng))
        except DataError as error:
            assert str(tmp_path) in str(error)
            continue
        for metadata in metadata_by_stem.values():
            assert metadata.time is None or isinstance(metadata.time, int) or math.isfinite(metadata.time)
        write_metadata_file(tmp_path / f"copy{index}", metadata_by_stem)
        known = {stem: metadata for stem, metadata in metadata_by_stem.items() if metadata != FrameMetadata()}
        assert read_metadata_file(tmp_path / f"copy{index}") == known


@pytest.mark.filterwarnings("ignore:::PIL")
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF", "WEBP", "BMP"])
def test_fuzzed_image_is_read_or_rejected(tmp_path, image_format, monkeypatch):
    monkeypatch.setattr(images, "MAX_PIXELS", 100_000)
    exif = Image.Exif()
    exif[0x0112], exif[0x010F], exif[0x011A] = 6, "maker", 72.0
    content, classes = encode_image(IDS, image_format, exif=exif), ClassSet.from_names(["soil", "crop"])
    (path := tmp_path / "a").write_bytes(content)
    # BMP has no EXIF orientation.
    expected = IDS if image_format == "BMP" else np.rot90(IDS, -1)
    is_lossy = image_format in ("JPEG", "WEBP")
    np.testing.assert_allclose(data.read_image(path)[..., 0], expected, atol=2 * is_lossy)
    if not is_lossy:
        np.testing.assert_array_equal(data.read_mask(path, classes), expected)
    for rng in get_fuzz_iterations(60):
        path.write_bytes(mutate_bytes(content, rng))
        assert read_frame_metadata(path, {}) == FrameMetadata()
        with suppress(DataError):
            image = data.read_image(path)
            assert image.dtype == np.uint8 and image.shape[2] == 3
            assert data.read_mask(path, classes).shape == image.shape[:2]


def test_fuzzed_mapping_is_read_or_named(tmp_path):
    content = b"source,group\ngrass,crop\nrock,void\n"
    (path := tmp_path / "a.csv").write_bytes(content)
    np.testing.assert_array_equal(join(["grass", "rock"], ["soil", "crop"], path).matrix, [[0, 1], [0, 0]])
    for rng in get_fuzz_iterations(60):
        path.write_bytes(mutate_bytes(content, rng))
        try:
            assert join(["grass", "rock"], ["soil", "crop"], path).matrix.shape == (2, 2)
        except DataError as error:
            assert "a.csv" in str(error)


def test_dataset_with_fuzzed_metadata_is_loaded_or_rejected(tmp_path):
    classes, sparse_mask = ClassSet.from_names(["soil", "crop"]), np.full(IDS.shape, 255, np.uint8)
    sparse_mask[0, :2] = 0, 1
    train = [IMAGE + offset for offset in range(4)], [IDS] * 4
    data.Dataset.from_arrays(classes, train=train).save(root := tmp_path / "fields")
    mask_path = root / "train/masks" / f"{Path(data.load(root).frames('train')[0].name).stem}.png"
    (root / "to_label.json").write_text('{"version": 1, "frames": ["train/a"]}')
    contents = {root / name: (root / name).read_bytes() for name in ("held_out.json", "to_label.json")}
    contents[mask_path] = encode_unlabelled_record(sparse_mask == 255)

    def write_and_load(replacements):
        for path, content in (contents | replacements).items():
            if path == mask_path:
                write_ids(path, sparse_mask, classes, chunks={UNLABELLED_CHUNK: content})
            else:
                path.write_bytes(content)
        return [frame.get_unlabelled_pixels() for frame in data.load(root).frames("train")]

    np.testing.assert_array_equal(write_and_load({})[0], sparse_mask == 255)
    for rng in get_fuzz_iterations(40):
        path = rng.choice(list(contents))
        with suppress(DataError):
            unlabelled_pixels = write_and_load({path: mutate_bytes(contents[path], rng)})
            assert all(pixels.shape == IDS.shape for pixels in unlabelled_pixels)


def test_fuzzed_manifest_keeps_its_intact_lines_and_never_claims_an_edited_file(tmp_path):
    names = [f"{index}.txt" for index in range(4)]
    with open_output(tmp_path, "predict") as output, output.replace_atomically(*names) as staging_directory:
        for name in names:
            (staging_directory / name).write_text(name)
    assert [OutputManifest(tmp_path).get_writer(name) for name in names] == ["predict"] * 4
    edited_name, *unedited_names = names
    (tmp_path / edited_name).write_text("edited")
    content = (tmp_path / MANIFEST_PATH).read_bytes()
    lines = {json.loads(line)[0]: line for line in content.splitlines()[1:]}
    for rng in get_fuzz_iterations(100):
        # The leading space selects text mutation, since JSON Lines is not one JSON value.
        mutated = mutate_bytes(b" " + content, rng)
        (tmp_path / MANIFEST_PATH).write_bytes(mutated)
        try:
            manifest = OutputManifest(tmp_path)
        except DataError as error:
            assert "format version" in str(error)
            continue
        assert manifest.get_writer(edited_name) is None
        for name in unedited_names:
            assert lines[name] not in mutated.splitlines() or manifest.get_writer(name) == "predict"
