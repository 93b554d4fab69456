import numpy as np
import pytest
from PIL import Image

from agriseg_tf.classes import VOID, ClassEntry, ClassSet
from agriseg_tf.data import read_mask, write_mask
from agriseg_tf.data.masks import read_ids, write_ids
from agriseg_tf.errors import DataError

CLASSES = ClassSet(
    [
        ClassEntry(0, "sky", (128, 128, 128)),
        ClassEntry(1, "barn", (128, 0, 0)),
        ClassEntry(3, "crop", (0, 200, 0)),
        ClassEntry(2, "void", (0, 0, 0)),
    ]
)
IDS = np.array([[3, 3, 0, 0], [1, 1, 2, 0]], np.uint8)
INDICES = np.array([[2, 2, 0, 0], [1, 1, VOID, 0]])
COLORS = np.array([(128, 128, 128), (128, 0, 0), (0, 0, 0), (0, 200, 0)], np.uint8)[IDS]


def create_palette_image(ids, palette):
    image = Image.fromarray(ids)
    image.putpalette(np.array(palette, np.uint8).tobytes())
    return image


ENCODINGS = {
    "grey": Image.fromarray(IDS),
    "16-bit": Image.fromarray(IDS.astype(np.uint16)),
    "grey saved as RGB": Image.fromarray(IDS).convert("RGB"),
    "grey with alpha": Image.fromarray(IDS).convert("LA"),
    "grey quantized to a palette": create_palette_image(
        3 - IDS, [(3, 3, 3), (2, 2, 2), (1, 1, 1), (0, 0, 0)]
    ),
    "ids under the VOC palette": create_palette_image(
        IDS, [(0, 0, 0), (128, 0, 0), (0, 128, 0), (128, 128, 0)]
    ),
    "colour": Image.fromarray(COLORS),
    "colour with alpha": Image.fromarray(COLORS).convert("RGBA"),
    "colour quantized to a palette": Image.fromarray(COLORS).quantize(4),
}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_all_encodings_give_the_same_indices(tmp_path, encoding):
    ENCODINGS[encoding].save(tmp_path / "mask.png")
    np.testing.assert_array_equal(read_mask(tmp_path / "mask.png", CLASSES), INDICES)


@pytest.mark.parametrize("mode", ["L", "1", "RGB", "P"])
def test_255_is_a_class_when_the_list_names_it(tmp_path, mode):
    classes = ClassSet([ClassEntry(0, "soil", (9, 9, 9)), ClassEntry(255, "weed", (0, 99, 0))])
    Image.fromarray(np.array([[0, 255]], np.uint8)).convert(mode).save(tmp_path / "mask.png")
    assert read_mask(tmp_path / "mask.png", classes).tolist() == [[0, 1]]


@pytest.mark.parametrize(
    ("pixels", "cause"),
    [
        (np.where(IDS == 3, 40, IDS), r"id 40 \(2 pixels"),
        (np.where(COLORS == 200, 201, COLORS), r"#00c900 \(2 pixels"),
    ],
)
def test_unlisted_value_is_rejected_with_its_count(tmp_path, pixels, cause):
    Image.fromarray(pixels).save(tmp_path / "mask.png")
    with pytest.raises(DataError, match=f"mask.png.*{cause}"):
        read_mask(tmp_path / "mask.png", CLASSES)


@pytest.mark.parametrize(
    ("file_format", "options", "is_lossy"),
    [
        ("JPEG", {}, True),
        ("WEBP", {}, True),
        ("WEBP", {"xmp": b"VP8L?"}, True),
        ("TIFF", {"compression": "jpeg"}, True),
        ("WEBP", {"lossless": True}, False),
        ("WEBP", {"lossless": True, "icc_profile": b"VP8 ?"}, False),
        ("TIFF", {"compression": "tiff_lzw"}, False),
    ],
)
def test_lossy_mask_is_rejected_regardless_of_its_suffix(tmp_path, file_format, options, is_lossy):
    Image.fromarray(IDS).save(tmp_path / "mask.png", file_format, **options)
    if is_lossy:
        with pytest.raises(DataError, match="compression changes ids"):
            read_mask(tmp_path / "mask.png", CLASSES)
    else:
        np.testing.assert_array_equal(read_mask(tmp_path / "mask.png", CLASSES), INDICES)


@pytest.mark.parametrize("encoding", ["RGBA", "LA", "key", "palette", "all"])
def test_transparent_pixels_are_void_regardless_of_their_value(tmp_path, encoding):
    ids_with_key = np.where(IDS == 3, 77, IDS) if encoding != "all" else np.full_like(IDS, 77)
    image, options = Image.fromarray(ids_with_key), {"transparency": 77}
    if encoding in ("RGBA", "LA"):
        image, options = image.convert(encoding), {}
        image.putalpha(Image.fromarray(np.where(IDS == 3, 0, 128).astype(np.uint8)))
    elif encoding == "palette":
        image = create_palette_image(ids_with_key, np.arange(768) % 251)
    image.save(tmp_path / "mask.png", **options)
    expected = np.where(ids_with_key == 77, VOID, INDICES)
    np.testing.assert_array_equal(read_mask(tmp_path / "mask.png", CLASSES), expected)
    np.testing.assert_array_equal(
        read_ids(tmp_path / "mask.png", CLASSES), np.where(ids_with_key == 77, 2, IDS)
    )


@pytest.mark.parametrize("mode", ["L", "P"])
def test_white_is_never_silently_void_if_it_is_a_listed_colour(tmp_path, mode):
    classes = ClassSet(
        [
            ClassEntry(0, "soil", (0, 0, 0)),
            ClassEntry(1, "crop", (9, 9, 9)),
            ClassEntry(2, "weed", (255,) * 3),
        ]
    )
    Image.fromarray(np.array([[0, 255]], np.uint8)).convert(mode).save(tmp_path / "mask.png")
    with pytest.raises(DataError, match="void or the colour of 'weed'"):
        read_mask(tmp_path / "mask.png", classes)
    Image.fromarray(np.array([[1, 255]], np.uint8)).convert(mode).save(tmp_path / "mask.png")
    assert read_mask(tmp_path / "mask.png", classes).tolist() == [[1, VOID]]


def test_two_ids_of_one_class_round_trip(tmp_path):
    classes = ClassSet([ClassEntry(0, "soil", (1, 2, 3)), ClassEntry(300, "soil", (4, 5, 6))])
    for ids in ([[0, 255]], [[0, 300]]):
        write_ids(tmp_path / "mask.png", np.array(ids, np.uint16), classes, chunks={b"teSt": b"kept"})
        assert read_ids(tmp_path / "mask.png", classes).tolist() == ids
        assert b"teStkept" in (tmp_path / "mask.png").read_bytes()


@pytest.mark.parametrize(("large_id", "mode"), [(200, "P"), (3000, "I;16")])
def test_written_mask_contains_ids_and_round_trips(tmp_path, large_id, mode):
    classes = ClassSet([ClassEntry(large_id, "a", (1, 2, 3)), ClassEntry(4, "b", (4, 5, 6))])
    labels = np.array([[0, 1, VOID]], np.uint8)
    write_mask(tmp_path / "mask.png", labels, classes)
    with Image.open(tmp_path / "mask.png") as image:
        assert (image.mode, np.asarray(image).tolist()) == (mode, [[large_id, 4, 255]])
    np.testing.assert_array_equal(read_mask(tmp_path / "mask.png", classes), labels)


def test_written_mask_keeps_its_classes_when_their_colours_are_swapped(tmp_path):
    before = ClassSet([ClassEntry(0, "a", (255, 0, 0)), ClassEntry(1, "b", (0, 0, 255))])
    after = ClassSet([ClassEntry(0, "a", (0, 0, 255)), ClassEntry(1, "b", (255, 0, 0))])
    write_mask(tmp_path / "mask.png", np.array([[0, 1]], np.uint8), before)
    assert read_mask(tmp_path / "mask.png", after).tolist() == [[0, 1]]


@pytest.mark.parametrize(
    ("palette", "cause"),
    [
        ([(0, 200, 0), (128, 128, 128), (128, 0, 0), (9, 9, 200)], "colour #0909c8"),
        ([(3, 3, 3), (1, 1, 1), (0, 0, 0), (40, 40, 40)], "id 40"),
    ],
)
def test_unlisted_value_in_a_quantized_palette_is_rejected(tmp_path, palette, cause):
    create_palette_image(IDS, palette).save(tmp_path / "mask.png")
    with pytest.raises(DataError, match=cause):
        read_mask(tmp_path / "mask.png", CLASSES)
