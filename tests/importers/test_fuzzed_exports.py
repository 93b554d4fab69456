"""A corrupt export is imported or rejected with a `DataError`. It never raises another exception."""

import json
import shutil
from contextlib import suppress
from pathlib import Path

import pytest

from agriseg_tf.classes import VOID
from agriseg_tf.data import load
from agriseg_tf.data.importers import import_dataset
from agriseg_tf.data.importers.label_maps import read_label_map
from agriseg_tf.errors import DataError, UsageError
from tests.helpers.fuzzing import get_fuzz_iterations, mutate_bytes

TOOL_EXPORTS = Path(__file__).with_name("tool_exports")
CONFIG_FILES = {
    "ultralytics": {
        "data.yaml": {
            "path": ".",
            "train": ["images"],
            "val": "val.txt",
            "masks_dir": "masks",
            "names": ["a", "b"],
            "label_mapping": {"0": 1},
        },
        "val.txt": "./images/a.jpg\n",
    },
    "lightly": {
        "data.yaml": {
            "train": {"images": "images", "masks": "masks/{image_path.stem}.png"},
            "classes": {"0": "a", "1": {"name": "b", "labels": [1]}},
            "ignore_classes": [0],
        },
    },
    "lists": {
        "split.json": {"train": ["a"], "test": [1]},
        "meta.csv": "file,split\na.jpg,val\n",
        "classes.json": {"a": 0, "b": 1},
    },
    "pair_list": {"pairs.txt": "images/a.jpg masks/a.png\n", "pairs.json": [["images/b.jpg", "masks/b.png"]]},
    "via": {
        "via.json": {
            "a.jpg1": {
                "filename": "a.jpg",
                "regions": [
                    {"shape_attributes": shape, "region_attributes": {"type": "weed"}}
                    for shape in (
                        {"name": "polyline", "all_points_x": [0, 30, 30, 0], "all_points_y": [0, 0, 30, 0]},
                        {"name": "ellipse", "cx": 9, "cy": 9, "rx": 5, "ry": 3, "theta": 1},
                    )
                ],
            }
        }
    },
    "label_studio_storage": {
        "7.json": {
            "id": 7,
            "task": {"id": 1, "data": {"image": "s3://farm/images/a.jpg"}},
            "result": [
                {
                    "type": "vectorlabels",
                    "value": {
                        "closed": True,
                        "vectorlabels": ["weed"],
                        "vertices": [
                            {"id": "a", "x": 0, "y": 0},
                            {"id": "b", "x": 90, "y": 0, "prevPointId": "a"},
                            {
                                "id": "c",
                                "x": 0,
                                "y": 90,
                                "prevPointId": "b",
                                "isBezier": True,
                                "controlPoint1": {"x": 50, "y": 90},
                            },
                        ],
                    },
                }
            ],
        }
    },
    "coco": {
        "coco.json": {
            "images": [{"id": 1, "file_name": "images/a.jpg", "height": 40, "width": 60}],
            "categories": [{"id": 1, "name": "weed"}],
            "annotations": [
                {"image_id": 1, "category_id": 1, "segmentation": [[0, 0, 9, 0, 0, 9]], "bbox": [0, 0, 9, 9]},
                {
                    "image_id": 1,
                    "category_id": 1,
                    "segmentation": {"size": [40, 60], "counts": [100, 50, 2250]},
                },
            ],
        }
    },
}
EXPECTED_FORMATS = {
    "label_studio": "label-studio",
    "label_studio_storage": "label-studio",
    "supervisely": "supervisely",
    "cvat_camvid": "folders",
    "ultralytics": "mask-yaml",
    "lightly": "mask-yaml",
    "lists": "folders",
    "pair_list": "folders",
    "via": "via",
    "coco": "coco",
}


def mutate_document(content, rng):
    if not content.startswith(b"["):
        return mutate_bytes(content, rng)
    with suppress(ValueError, KeyError, TypeError, RecursionError):
        return json.dumps(json.loads(mutate_bytes(b'{"list": %s}' % content, rng))["list"]).encode()
    return content[: rng.randrange(len(content))]


@pytest.mark.parametrize("name", EXPECTED_FORMATS)
def test_mutated_export_imports_or_is_rejected(export, output, name):
    export.write_pairs("a", "b") if name in CONFIG_FILES else shutil.copytree(
        TOOL_EXPORTS / name, export.root
    )
    for file, content in CONFIG_FILES.get(name, {}).items():
        export.write_text(file, content)
    files = {
        path: path.read_bytes()
        for path in sorted(export.root.rglob("*.*"))
        if path.suffix not in (".png", ".jpg")
    }
    intact = import_dataset(export.root, output, unlabelled="void")
    assert intact.format == EXPECTED_FORMATS[name]
    assert all((frame.mask() != VOID).any() for frames in load(output).splits.values() for frame in frames)
    for rng in get_fuzz_iterations(10):
        path = rng.choice(list(files))
        path.write_bytes(mutate_document(files[path], rng))
        with suppress(DataError, UsageError):
            import_dataset(export.root, output, unlabelled="void", overwrite=True)
        path.write_bytes(files[path])


def test_shape_with_nan_vertex_is_reported(export, output):
    shutil.copytree(TOOL_EXPORTS / "supervisely", export.root)
    for path in export.root.glob("*/ann/*.json"):
        document = json.loads(path.read_text())
        for entry in document["objects"]:
            for hole in entry.get("points", {}).get("interior", ()):
                hole[0][0] = float("nan")
        path.write_text(json.dumps(document))
    assert "shapes with invalid geometry" in import_dataset(export.root, output, unlabelled="void").skipped


def test_mutated_label_map_parses_or_is_rejected(tmp_path):
    forms = b"index,name,r,g,b\n1,a,0,0,9\n0,b,1,2,3\n", b"a:1,2,3::\nb:4,5,6::\n", b"1 a 1 2 3\n0 b 4 5 6\n"
    for form in forms:
        (tmp_path / "a.txt").write_bytes(form)
        assert [entry.name for entry in read_label_map(tmp_path / "a.txt")] == ["a", "b"]
    for rng in get_fuzz_iterations(100):
        (tmp_path / "a.txt").write_bytes(mutate_bytes(rng.choice(forms), rng))
        try:
            assert read_label_map(tmp_path / "a.txt")
        except DataError as error:
            assert "a.txt" in str(error)
