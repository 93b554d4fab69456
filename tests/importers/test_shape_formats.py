import base64
import json
import tracemalloc
from functools import partial

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask

from agriseg_tf.data.importers import import_dataset
from agriseg_tf.data.importers.rasterization import Shape, encode_patch, encode_polygons, rasterize_shapes
from agriseg_tf.errors import DataError, UsageError

NAMES = ["field", "person", "pole"]


def get_box_points(left, top, right, bottom):
    return [[left, top], [right, top], [right, bottom], [left, bottom]]


def write_labelme(export, shapes, **extra_fields):
    entries = [
        {"label": name, "points": points, "shape_type": "rectangle" if len(points) == 2 else "polygon"}
        for name, points in shapes
    ]
    export.write_text(
        "a.json", {"shapes": entries, "imagePath": "C:\\fields\\a.jpg", "imageData": None, **extra_fields}
    )


def write_coco(export, shapes, *extra, name="annotations/instances.json"):
    def make_annotation(name, points):
        box = [*points[0], *np.subtract(points[1], points[0]).tolist()] if len(points) == 2 else []
        rings = [np.ravel(points).tolist()] if len(points) > 2 else []
        return {"image_id": 7, "category_id": 10 * NAMES.index(name) + 1, "segmentation": rings, "bbox": box}

    content = {
        "images": [{"id": 7, "file_name": "a.jpg", "height": 40, "width": 60}],
        "categories": [{"id": 10 * number + 1, "name": name} for number, name in enumerate(NAMES)],
        "annotations": [make_annotation(*shape) for shape in shapes] + list(extra),
    }
    export.write_text(name, content)


def write_cvat(export, shapes, extra=""):
    elements = [
        '<box label="{}" xtl="{}" ytl="{}" xbr="{}" ybr="{}"/>'.format(name, *np.ravel(points))
        if len(points) == 2
        else f'<polygon label="{name}" points="{";".join(f"{x},{y}" for x, y in points)}"/>'
        for name, points in shapes
    ]
    image = f'<image name="a.jpg" width="60" height="40">{"".join(elements)}{extra}</image>'
    export.write_text("annotations.xml", f"<annotations>{image}</annotations>")


def write_yolo(export, shapes):
    lines = []
    for name, points in shapes:
        points = np.reshape(points, (-1, 2)) / (60, 40)
        numbers = [points.mean(axis=0), points[1] - points[0]] if len(points) == 2 else points
        lines.append(" ".join(map(str, [NAMES.index(name), *np.ravel(numbers)])))
    export.write_text("labels/a.txt", "\r\n".join(lines))
    export.write_text("data.yaml", f"names: {NAMES}")


for_each_format = pytest.mark.parametrize("write", [write_labelme, write_coco, write_cvat, write_yolo])
FIELD, PERSON = ("field", get_box_points(0, 10, 60, 40)), ("person", get_box_points(20, 20, 30, 30))


@pytest.fixture(autouse=True)
def write_default_image(export):
    export.write_image("images/a.jpg")


@for_each_format
@pytest.mark.parametrize("shapes", [[FIELD, PERSON], [PERSON, FIELD]])
def test_nested_shape_is_visible_in_either_order(export, output, read_masks, write, shapes):
    write(export, shapes)
    assert import_dataset(export.root, output, unlabelled="sky").format == write.__name__.removeprefix(
        "write_"
    )
    mask = read_masks(output)["a"]
    assert set(mask[20:30, 20:30].flat) == {"person"}
    assert set(mask[32:].flat) == set(mask[10:, :20].flat) == {"field"}
    assert set(mask[:10].flat) == {"sky"}


@for_each_format
def test_uncovered_pixels_are_never_guessed(export, output, read_masks, write):
    write(export, [FIELD])
    with pytest.raises(UsageError, match=r"25\.0% of .*a\.jpg.*unlabelled="):
        import_dataset(export.root, output)
    assert not output.exists()
    import_dataset(export.root, output, unlabelled="void")
    assert read_masks(output)["a"][0, 0] == "void"
    write(export, [("field", get_box_points(0, 0, 60, 40))])
    assert import_dataset(export.root, output, overwrite=True).frames == {"train": 1}


@for_each_format
def test_box_becomes_void_except_for_smaller_shapes(export, output, read_masks, write):
    write(export, [("pole", [[15, 5], [35, 35]]), FIELD, PERSON])
    result = import_dataset(export.root, output, unlabelled="sky")
    mask = read_masks(output)["a"]
    assert [mask[7, 17], mask[33, 17], mask[25, 25], mask[25, 45]] == ["void", "void", "person", "field"]
    assert "'pole'" in result.skipped["boxes, which became void"][0]
    import_dataset(export.root, output, unlabelled="sky", fill_boxes=True, overwrite=True)
    assert read_masks(output)["a"][7, 17] == "pole"


@for_each_format
def test_empty_shapes_are_reported_and_skipped(export, output, read_masks, write):
    write(export, [FIELD, ("person", []), ("pole", get_box_points(80, 50, 90, 60))])
    result = import_dataset(export.root, output, unlabelled="void")
    assert [entry.split()[0] for entry in result.skipped["shapes with no area in the image"]] == [
        "'person'",
        "'pole'",
    ]
    assert set(read_masks(output)["a"].flat) == {"field", "void"}


@pytest.mark.parametrize(
    ("write", "top"),
    [(write_labelme, "field"), (write_cvat, "field"), (write_coco, "person"), (write_yolo, "person")],
)
def test_partial_overlaps_follow_z_order_or_area(export, output, read_masks, write, top):
    write(export, [("person", get_box_points(20, 2, 30, 18)), FIELD])
    import_dataset(export.root, output, unlabelled="void")
    assert read_masks(output)["a"][15, 25] == top


def test_polygons_are_filled_as_coco_fills_them():
    rng = np.random.default_rng(0)
    for _ in range(50):
        ring = rng.uniform(-10, 70, 12).tolist()
        expected = coco_mask.decode(coco_mask.frPyObjects([ring], 40, 60))[..., 0]
        found = rasterize_shapes(
            [Shape("a", partial(encode_polygons, [ring]))], (40, 60), has_z_order=False
        ).codes
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("has_z_order", [True, False])
def test_compositing_matches_a_per_pixel_oracle(has_z_order):
    rng = np.random.default_rng(0)
    for _ in range(30):
        shapes, covers = [], {}
        for name in "abcdefgh":
            pixels, (top, left) = rng.random(rng.integers(1, 12, 2)) < 0.9, rng.integers(-3, 9, 2)
            shapes.append(Shape(name, partial(encode_patch, top, left, pixels), rng.random() < 0.2))
            canvas = np.zeros((30, 30), bool)
            canvas[top + 3 :, left + 3 :][: pixels.shape[0], : pixels.shape[1]] = pixels
            covers[name] = canvas[3:13, 3:15]
        codes, drawn, _, _ = rasterize_shapes(shapes, (10, 12), has_z_order=has_z_order)
        expected = np.zeros((10, 12), int)
        for number, shape in enumerate(drawn, 1):
            cover = covers[shape.class_name].copy()
            for earlier in range(1, number):
                visible, margin = (
                    expected == earlier,
                    covers[shape.class_name].sum() - covers[drawn[earlier - 1].class_name].sum(),
                )
                if (
                    margin >= 0
                    if shape.is_box
                    else margin > 0 and cover[visible].sum() >= 0.9 * visible.sum()
                ):
                    cover &= ~visible
            expected[cover] = number
        np.testing.assert_array_equal(codes, expected)


def test_peak_memory_is_proportional_to_the_image():
    rows = [
        Shape("crop", partial(encode_polygons, [[x, 0, x + 2, 0, x + 1002, 2000, x + 1000, 2000]]))
        for x in range(0, 1000, 10)
    ]
    tracemalloc.start()
    codes = rasterize_shapes(rows, (2000, 2000), has_z_order=False).codes
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (codes.max(), peak < 4 * codes.size) == (100, True)


def test_compressed_and_uncompressed_coco_rle(export, output, read_masks):
    pixels = np.zeros((40, 60), np.uint8, order="F")
    pixels[15:18, 40:55] = 1
    packed = {"size": [40, 60], "counts": coco_mask.encode(pixels)["counts"].decode()}
    crowd = {"size": [40, 60], "counts": [92, 6, 34, 6, 2262]}
    short = {"size": [40, 60], "counts": [5, 5]}
    write_coco(
        export,
        [FIELD],
        *(
            {"image_id": 7, "category_id": n, "segmentation": rle}
            for n, rle in ((21, packed), (11, crowd), (11, short))
        ),
    )
    result = import_dataset(export.root / "annotations" / "instances.json", output, unlabelled="void")
    mask = read_masks(output)["a"]
    np.testing.assert_array_equal(mask == "pole", pixels)
    assert (mask == "person").sum() == (mask[12:18, 2:4] == "person").sum() == 12
    assert result.classes.ids == (1, 11, 21)
    assert len(result.skipped["shapes with invalid geometry"]) == 1


def test_coco_splits_may_reuse_file_names(export, output, read_masks):
    for split, shape in (("train2017", FIELD), ("val2017", PERSON)):
        export.write_image(f"{split}/a.jpg")
        write_coco(export, [shape], name=f"annotations/instances_{split}.json")
    assert import_dataset(export.root, output, unlabelled="void").frames == {"train": 1, "val": 1}
    assert (output / "val/images/val2017_a.jpg").read_bytes() == (export.root / "val2017/a.jpg").read_bytes()
    assert read_masks(output)["val2017_a"][25, 25] == "person"


def test_cvat_masks_ellipses_and_layers(export, output, read_masks):
    extra = """
        <mask label="pole" rle="1, 2, 1, 2" left="3" top="4" width="3" height="2"/>
        <ellipse label="person" cx="40" cy="15" rx="12" ry="3" rotation="45" z_order="-1"/>
        <polyline label="wire" points="0,0;9,9"/><tag label="sunny"/>"""
    write_cvat(export, [("field", get_box_points(0, 15, 60, 40))], extra)
    result = import_dataset(export.root, output, unlabelled="void")
    mask = read_masks(output)["a"]
    assert np.argwhere(mask == "pole").tolist() == [[4, 4], [4, 5], [5, 4], [5, 5]]
    assert [mask[9, 34], mask[9, 46], mask[20, 45]] == ["person", "void", "field"]
    assert result.classes.names == ("field", "person", "pole")


def test_cvat_video_tracks(export, output, read_masks):
    shapes = "".join(f'<polygon frame="{n}" outside="{n}" points="0,0;30,0;30,40"/>' for n in (0, 1))
    export.write_text("annotations.xml", f'<annotations><track label="field">{shapes}</track></annotations>')
    export.write_image("images/frame_000000.PNG")
    export.write_image("images/frame_000001.PNG")
    import_dataset(export.root, output, unlabelled="void")
    assert {stem: mask[2, 25] for stem, mask in read_masks(output).items()} == {"frame_000000": "field"}
    import_dataset(export.root, output, unlabelled="soil", overwrite=True)
    assert read_masks(output)["frame_000001"][2, 25] == "soil"


def test_labelme_embedded_image_and_special_characters(export, output, read_masks):
    image = (export.root / "images/a.jpg").read_bytes()
    export.write_image("images/a.jpg", seed="another image")
    shapes = [("=1+1", FIELD[1]), (" <b>é</b> ", PERSON[1]), ("__ignore__", get_box_points(0, 0, 5, 5))]
    write_labelme(export, shapes, imageData=base64.b64encode(image).decode())
    export.write_text("cut.json", '{"shapes": [')
    result = import_dataset(export.root, output, unlabelled="sky")
    assert (output / "train/images/a.jpg").read_bytes() == image
    assert set(read_masks(output)["a"].flat) == {"=1+1", "<b>é</b>", "sky", "void"}
    assert "cut.json" in result.skipped["invalid JSON files"][0]


def test_shapes_refer_to_the_exif_rotated_image(export, output, read_masks):
    exif = Image.Exif()
    exif[274] = 6
    export.write_image("images/a.jpg", exif=exif)
    write_labelme(export, [("field", get_box_points(0, 50, 40, 60))], imageHeight=60, imageWidth=40)
    import_dataset(export.root, output, unlabelled="void")
    assert read_masks(output)["a"][55, 5] == "field"
    write_labelme(export, [FIELD], imageHeight=40, imageWidth=60)
    with pytest.raises(DataError, match=r"a\.jpg is 60x40.*EXIF"):
        import_dataset(export.root, output, unlabelled="void", overwrite=True)
    assert read_masks(output)["a"][55, 5] == "field"


@pytest.mark.parametrize(
    ("write", "name", "corrupt"),
    [
        (write_coco, "annotations/instances.json", lambda text: text[:-20]),
        (
            write_coco,
            "annotations/instances.json",
            lambda text: text.replace('"category_id": 1', '"category_id": 5'),
        ),
        (write_coco, "annotations/instances.json", lambda text: text.replace("file_name", "name")),
        (write_cvat, "annotations.xml", lambda text: text[:-20]),
        (write_labelme, "a.json", lambda text: json.dumps(json.loads(text) | {"shapes": [3]})),
        (write_yolo, "labels/a.txt", lambda text: "9" + text),
        (write_yolo, "labels/a.txt", lambda text: "0 10 10 50 10 50 30"),
        (write_yolo, "labels/a.txt", lambda text: text.replace(".", ",")),
    ],
)
def test_corrupt_file_is_rejected_by_name(export, output, write, name, corrupt):
    write(export, [FIELD])
    export.write_text(name, corrupt((export.root / name).read_text()))
    with pytest.raises(DataError, match=name):
        import_dataset(export.root, output, unlabelled="void")
    assert not output.exists()
