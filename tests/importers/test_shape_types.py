"""Shape types and record layouts of the individual annotation tools."""

import csv
import json
import math

import numpy as np
import pytest

from agriseg_tf.data.importers import import_dataset
from agriseg_tf.errors import DataError

ROWS, COLUMNS = np.indices((40, 60))
VIA_POLYGON = {"name": "polygon", "all_points_x": [20, 50, 50, 20], "all_points_y": [10, 10, 30, 30]}
VIA_POLYGON_PIXELS = (COLUMNS >= 20) & (COLUMNS < 50) & (ROWS >= 10) & (ROWS < 30)


@pytest.fixture(autouse=True)
def write_default_image(export):
    export.write_image("img/a.jpg")


def write_label_studio(export, control_type, **value):
    result = {"id": "r", "type": control_type, "value": {control_type: ["person"], **value}}
    export.write_text("tasks.json", [{"data": {"image": "img/a.jpg"}, "annotations": [{"result": [result]}]}])


def write_supervisely(export, geometry_type, **geometry):
    shape = {"classTitle": "person", "geometryType": geometry_type, **geometry}
    export.write_text("ann/a.jpg.json", {"size": {"height": 40, "width": 60}, "objects": [shape]})


def write_via(export, shape_type, **geometry):
    region = {"shape_attributes": {"name": shape_type, **geometry}, "region_attributes": {"type": "person"}}
    export.write_text("via.json", {"a.jpg1": {"filename": "img/a.jpg", "regions": [region]}})


def write_labelme(export, shape_type, **geometry):
    shape = {"label": "person", "shape_type": shape_type, **geometry}
    export.write_text("img/a.json", {"imagePath": "a.jpg", "shapes": [shape]})


def write_cvat(export, tag, **geometry):
    attributes = " ".join(f'{name}="{value}"' for name, value in geometry.items())
    export.write_text(
        "a.xml",
        f'<annotations><image name="a.jpg"><{tag} label="person" {attributes}/></image></annotations>',
    )


def write_coco(export, key, **geometry):
    annotation = {"image_id": 1, "category_id": 1, key: geometry}
    images, categories = [{"id": 1, "file_name": "img/a.jpg"}], [{"id": 1, "name": "person"}]
    export.write_text("coco.json", {"images": images, "categories": categories, "annotations": [annotation]})


@pytest.mark.parametrize(
    ("write_shape", "shape_type"),
    [
        *(
            (write, "spline")
            for write in (write_supervisely, write_via, write_labelme, write_cvat, write_coco)
        ),
        (write_coco, "segmentation"),
        (write_label_studio, "splinelabels"),
        (write_label_studio, "polygonlabels"),
    ],
)
def test_unknown_shape_type_is_rejected(export, output, write_shape, shape_type):
    write_shape(export, shape_type, knots=[1, 2, 3])
    with pytest.raises(DataError, match="class 'person' with the unknown type"):
        import_dataset(export.root, output, unlabelled="soil")


@pytest.mark.parametrize(
    ("write_shape", "shape_type", "geometry"),
    [
        (write_coco, "segmentation", {"size": [40, 60], "counts": [5, 5]}),
        (write_labelme, "polygon", {"points": [[0, 0], [9, 9], [1e9, 0]]}),
        (write_cvat, "mask", {"rle": "1, 2", "left": 0, "top": 0, "width": 9, "height": 9}),
    ],
)
def test_invalid_geometry_never_becomes_the_unlabelled_class(
    export, output, write_shape, shape_type, geometry
):
    write_shape(export, shape_type, **geometry)
    with pytest.raises(DataError, match=r"class 'person'.*geometry is invalid"):
        import_dataset(export.root, output, unlabelled="soil")


CUBOID = [[20, 5], [20, 30], [35, 5], [35, 30], [25, 10], [25, 35], [40, 10], [40, 35]]
CVAT_CUBOID_NAMES = [
    f"{axis}{corner}{face}" for face in "12" for corner in ("tl", "bl", "tr", "br") for axis in "xy"
]


@pytest.mark.parametrize(
    ("write_shape", "shape_type", "geometry"),
    [
        (write_supervisely, "oriented_bbox", {"points": [[10, 17], [50, 23]], "angle": math.pi / 3}),
        (write_supervisely, "cuboid", {"points": CUBOID}),
        (write_supervisely, "cuboid_2d", {"vertices": {str(n): {"loc": xy} for n, xy in enumerate(CUBOID)}}),
        (write_labelme, "cuboid", {"points": CUBOID}),
        (write_cvat, "cuboid", dict(zip(CVAT_CUBOID_NAMES, np.ravel(CUBOID), strict=True))),
        (write_via, "rect", {"x": 20, "y": 5, "width": 20, "height": 30}),
    ],
)
def test_box_types_become_void_or_are_filled(export, output, read_masks, write_shape, shape_type, geometry):
    write_shape(export, shape_type, **geometry)
    for fill_boxes, expected in ((False, "void"), (True, "person")):
        import_dataset(export.root, output, unlabelled="soil", fill_boxes=fill_boxes, overwrite=True)
        mask = read_masks(output)["a"]
        assert [mask[32, 37], mask[8, 23], mask[20, 45]] == [expected, expected, "soil"]


def test_label_studio_closed_vector_follows_links_and_curves(export, output, read_masks):
    vertices = [
        {"id": "a", "x": 0, "y": 0, "prevPointId": None},
        {
            "id": "c",
            "x": 50,
            "y": 100,
            "prevPointId": "b",
            "isBezier": True,
            "controlPoint1": {"x": 100, "y": 100},
        },
        {"id": "d", "x": 0, "y": 100, "prevPointId": "c"},
        {
            "id": "b",
            "x": 50,
            "y": 0,
            "prevPointId": "a",
            "isBezier": True,
            "controlPoint2": {"x": 100, "y": 0},
        },
    ]
    write_label_studio(export, "vectorlabels", vertices=vertices, closed=True)
    import_dataset(export.root, output, unlabelled="soil")
    is_person = read_masks(output)["a"] == "person"
    # The curve's rightmost point is at 87.5% of the width.
    assert (is_person[:, :30].all(), is_person[20, 51], is_person[:, 53:].any()) == (True, True, False)
    write_label_studio(export, "vectorlabels", vertices=vertices, closed=False)
    result = import_dataset(export.root, output, unlabelled="soil", overwrite=True)
    assert list(result.skipped) == ["shapes with no area in the image"]


@pytest.mark.parametrize("layout", ["min", "storage", "storage without suffix"])
def test_label_studio_uses_the_latest_annotation_and_skips_unlabelled_tasks(
    export, output, read_masks, layout
):
    export.write_image("img/b.jpg")
    records = []
    for annotation_id, stem, class_name, year in (
        (3, "a", "person", 2025),
        (4, "a", "crop", 2024),
        (None, "b", "", 0),
    ):
        task = {"id": ord(stem), "image": f"s3://farm/img/{stem}.jpg"}
        regions = (
            [{"points": [[0, 0], [100, 0], [0, 100]], "polygonlabels": [class_name]}] if class_name else []
        )
        if layout == "min":
            records.append(task | {"annotation_id": annotation_id, "updated_at": str(year), "label": regions})
            export.write_text("min.json", records)
        else:
            record = {"id": annotation_id, "updated_at": str(year), "was_cancelled": not regions}
            record |= {
                "task": {"id": task["id"], "data": task},
                "result": [{"value": value} for value in regions],
            }
            export.write_text(f"{annotation_id or 5}{'.json' * (layout == 'storage')}", record)
    result = import_dataset(export.root, output, unlabelled="soil")
    assert {stem: mask[1, 1] for stem, mask in read_masks(output).items()} == {"a": "person"}
    assert "b.jpg" in result.skipped["unlabelled tasks"][0]
    assert "id 4" in result.skipped["superseded annotations"][0]


@pytest.mark.parametrize("suffix", ["", " 0.9", " {track_id}", " 0.9 {track_id}"])
def test_yolo_confidences_and_track_ids_are_ignored(export, output, read_masks, suffix):
    lines = "0 0 0 .5 0 .5 .5 0 .5", "0 .75 .75 .5 .5"
    export.write_text(
        "img/a.txt",
        "\n".join(line + suffix.format(track_id=n) for line, n in zip(lines, (1, 37), strict=True)),
    )
    export.write_text("data.yaml", "names: [weed]")
    import_dataset(export.root, output, unlabelled="soil")
    expected = np.array([["weed", "soil"], ["soil", "void"]]).repeat(20, 0).repeat(30, 1)
    np.testing.assert_array_equal(read_masks(output)["a"], expected)


def test_yolo_pose_without_a_config_is_rejected(export, output):
    export.write_text("img/a.txt", "0 .5 .5 .2 .2 .4 .4 2 .6 .6 2")
    with pytest.raises(DataError, match="pose keypoints"):
        import_dataset(export.root, output, unlabelled="soil")


@pytest.mark.parametrize(
    "segmentation", [[[20, 10], [50, 10], [50, 30], [20, 30]], [[[20, 10], [50, 10], [50, 30], [20, 30]]]]
)
def test_coco_polygon_of_vertex_pairs(export, output, read_masks, segmentation):
    write_coco(export, "segmentation")
    path = export.root / "coco.json"
    path.write_text(path.read_text().replace("{}", json.dumps(segmentation)))
    import_dataset(export.root, output, unlabelled="soil")
    np.testing.assert_array_equal(read_masks(output)["a"] == "person", VIA_POLYGON_PIXELS)


@pytest.mark.parametrize("layout", ["via1", "via2", "project", "csv"])
def test_via_layouts(export, output, read_masks, layout):
    export.write_image("img/b.jpg")
    region = {"shape_attributes": VIA_POLYGON, "region_attributes": {"name": "no. 7", "type": {"weed": True}}}
    entries = {
        "a.jpg1": {"filename": "a.jpg", "regions": {"0": region} if layout == "via1" else [region]},
        "b.jpg1": {"filename": "b.jpg", "regions": []},
    }
    if layout == "csv":
        with export.prepare_path("via.csv").open("w", newline="") as file:
            header = "filename", "region_shape_attributes", "region_attributes"
            csv.writer(file).writerows(
                [header, ("a.jpg", *map(json.dumps, region.values())), ("b.jpg", "{}", "{}")]
            )
    else:
        export.write_text("via.json", {"_via_img_metadata": entries} if layout == "project" else entries)
    result = import_dataset(export.root, output, unlabelled="soil")
    assert (result.format, result.frames) == ("via", {"train": 1})
    assert "b.jpg" in result.skipped["images without regions"][0]
    np.testing.assert_array_equal(read_masks(output)["a"], np.where(VIA_POLYGON_PIXELS, "weed", "soil"))


@pytest.mark.parametrize(
    ("shape_type", "geometry", "area"),
    [
        ("circle", {"cx": 30, "cy": 20, "r": 10}, 100 * math.pi),
        ("ellipse", {"cx": 30, "cy": 20, "rx": 5, "ry": 25, "theta": math.pi / 2}, 125 * math.pi),
        ("polyline", {"all_points_x": [20, 50, 50, 20, 20], "all_points_y": [10, 10, 30, 30, 11]}, 600),
        ("polyline", {"all_points_x": [0, 20, 40, 60], "all_points_y": [10, 30, 30, 10]}, 0),
    ],
)
def test_via_shape_areas(export, output, read_masks, shape_type, geometry, area):
    write_via(export, shape_type, **geometry)
    import_dataset(export.root, output, unlabelled="soil")
    assert (read_masks(output)["a"] == "person").sum() == pytest.approx(area, rel=0.03)


def test_via_with_ambiguous_class_attribute_is_rejected(export, output):
    region = {"shape_attributes": VIA_POLYGON, "region_attributes": {"plant": "dock", "stage": "young"}}
    export.write_text("via.json", [{"filename": "a.jpg", "regions": [region]}])
    with pytest.raises(DataError, match="attributes plant, stage"):
        import_dataset(export.root, output, unlabelled="soil")
