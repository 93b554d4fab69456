import csv

import numpy as np
import pytest
from skimage.color import deltaE_ciede2000, rgb2lab

from agriseg_tf.classes import FARM, VOID, ClassSet, append_class
from agriseg_tf.errors import DataError

CANONICAL_CSV = "id,name,color\n0,soil,#6b4423\n7,crop,#7ac943\n9,void,#000000\n"


def read_classes(tmp_path, content):
    path = tmp_path / "classes.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return ClassSet.read(path)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CANONICAL_CSV.replace("\n", "\r\n"),
        CANONICAL_CSV.replace("\n", "\r"),
        CANONICAL_CSV.replace(",", ";"),
        CANONICAL_CSV.replace(",", "\t"),
        CANONICAL_CSV.replace(",", " , "),
        "sep=;\n" + CANONICAL_CSV.replace(",", ";"),
        "Classes of 2026,,\n\n" + CANONICAL_CSV,
        CANONICAL_CSV.replace("id,name,color", "ID,Name,COLOUR"),
        CANONICAL_CSV.replace("\n", ",\n,,\n\n"),
        CANONICAL_CSV.replace("7,", "7.0,").replace("#7ac943", '"122, 201, 67"').replace("#6b4423", "6B4423"),
        "name,note,color,id\nsoil,bare,#6b4423,0\ncrop,,#7ac943,7\nvoid,,black,9",
    ],
)
def test_spreadsheet_dialects_give_the_same_classes(tmp_path, text):
    assert read_classes(tmp_path, text) == read_classes(tmp_path, CANONICAL_CSV)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("0,soil,#000000", "header"),
        ("id,name\n1,a\n1,b", "both 'a' and 'b'"),
        ("id,name\nx,a", "Line 2"),
        ("id,name\n1,", "no name"),
        ("id,name\n70000,a", "65535"),
        ("id,name,color\n1,a,#12", "#12"),
        ("id,name,color\n1,a,10,20,30", "more cells"),
        ("id,name\n0,void", "0 classes"),
        ("id,name\n" + "".join(f"{n},c{n}\n" for n in range(256)), "256 classes"),
        ("id,name\n1,maïs".encode("cp1252"), "UTF-8"),
    ],
)
def test_invalid_file_is_rejected_with_file_and_cause(tmp_path, content, cause):
    with pytest.raises(DataError, match=f"classes.csv.*{cause}"):
        read_classes(tmp_path, content)


def test_rows_that_share_a_name_are_one_class_with_the_first_id(tmp_path):
    classes = read_classes(tmp_path, "id,name\n5,crop\n2,soil\n300,crop\n3,Void")
    assert (classes.names, classes.ids) == (("crop", "soil"), (5, 2))
    assert classes.index_by_id == {5: 0, 2: 1, 300: 0, 3: VOID, 255: VOID}


def test_names_round_trip_and_formulas_are_escaped(tmp_path):
    classes = ClassSet.from_names(["=1+1", "'=2", "-x", "a,b", "<b>é</b>"])
    classes.write(tmp_path / "classes.csv")
    assert ClassSet.read(tmp_path / "classes.csv") == classes
    cells = [row[1] for row in csv.reader((tmp_path / "classes.csv").read_text("utf-8").splitlines())]
    assert not any(cell.startswith(("=", "-")) for cell in cells)


def test_the_farm_classes_are_18_with_distinct_colours():
    assert len(FARM) == len(FARM.index_by_color) == 18


def test_default_colours_suit_their_names():
    soil, soy, weed, sky, person = ClassSet.from_names(
        ["Bare soil", "soy", "grass_weeds", "sky", "people"]
    ).colors
    assert soil[0] > soil[1] > soil[2] and soil.max() < 150
    assert [color.argmax() for color in (soy, weed, sky, person)] == [1, 0, 2, 0]
    assert ClassSet.from_names(FARM.names) == FARM


@pytest.mark.parametrize(
    "names",
    [[f"class {n}" for n in range(12)], ["soy", "maize", "grass", "tree", "weed a", "weed b", "soil", "mud"]],
)
def test_default_colours_are_distinct_and_stable_when_a_class_is_added(names):
    colors = ClassSet.from_names(names).colors
    lab_colors = rgb2lab(colors)
    assert all(
        deltaE_ciede2000(lab_colors[a], lab_colors[b]) > 10 for a in range(len(names)) for b in range(a)
    )
    np.testing.assert_array_equal(ClassSet.from_names([*names, "person"]).colors[:-1], colors)


def test_maximum_class_count_has_unique_colours():
    assert (
        len(
            ClassSet.from_names(
                [f"{word} {n}" for n in range(85) for word in ("a", "soil", "sky")]
            ).index_by_color
        )
        == 255
    )


def test_append_class_preserves_the_csv_dialect(tmp_path):
    original_text = "\ufeffName;Note;ID\r\nsoil;bare;0\r\nvoid;;2"
    before = read_classes(tmp_path, original_text)
    after = append_class(tmp_path / "classes.csv", "=a;b")
    assert (after.entries[:2], after.entries[2][:2]) == (before.entries, (1, "=a;b"))
    assert (tmp_path / "classes.csv").read_bytes() == f'{original_text}\r\n"\'=a;b";;1\r\n'.encode()
    for name in ("Soil", "", "a\x1b"):
        with pytest.raises(DataError, match=r"classes\.csv"):
            append_class(tmp_path / "classes.csv", name)
