import json
import lzma
import zipfile
from pathlib import Path

import pytest

import agriseg_tf as ag
from agriseg_tf.classes import FARM, ClassSet, append_class, merge_roles
from agriseg_tf.classes.role_migration import read_stored_classes
from agriseg_tf.errors import DataError, UsageError
from agriseg_tf.mapping import transfer_roles
from agriseg_tf.models.loading import read_model_classes

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "classes.csv"


def test_role_column_is_read_and_survives_every_stored_form(path):
    path.write_text("id;name;Role\n0;pedestrian path;Drivable\n1;Mensch;\n2;Mensch;living\n3;puddle\n9;void;")
    classes = ClassSet.read(path)
    assert classes.roles == ("drivable", "living", None)
    assert classes.get_role_indices("living", "drivable") == [0, 1]
    classes.write(path)
    assert ClassSet.read(path).entries == classes.entries
    assert ClassSet.from_config(json.loads(json.dumps(classes.get_config()))).entries == classes.entries


def test_class_set_without_roles_is_stored_without_them(path):
    classes = ClassSet.from_names(["person"])
    classes.write(path)
    assert path.read_text() == "id,name,color\n0,person,#ff2d55\n"
    assert classes.get_config() == [{"id": 0, "name": "person", "color": "#ff2d55"}]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("0,soil,driveable", "'soil' has the unknown role 'driveable'.*drivable, crop, living"),
        ("0,soil,drivable\n1,soil,crop", "both the roles"),
        ("0,soil,\n1,void,drivable", "Id 1 is void"),
    ],
)
def test_invalid_role_is_rejected_with_file_and_cause(path, rows, message):
    path.write_text(f"id,name,role\n{rows}")
    with pytest.raises(DataError, match=f"classes.csv.*{message}"):
        ClassSet.read(path)


def test_invalid_role_arguments_are_rejected():
    with pytest.raises(UsageError, match="each of the 2 names"):
        ClassSet.from_names(["a", "b"], ["crop"])
    with pytest.raises(UsageError, match="cow"):
        FARM.with_roles({"cow": "living"})
    with pytest.raises(UsageError, match="alive"):
        FARM.get_role_indices("alive")


def test_roles_do_not_affect_equality():
    modified = FARM.with_roles({"swath": "crop", "sky": None})
    assert (modified.roles[0], modified.roles[14], modified.roles[17]) == ("living", "crop", None)
    assert modified == FARM and hash(modified) == hash(FARM)


def test_appending_a_class_adds_the_role_column_once(path):
    path.write_bytes("\ufeffName;Note;ID\r\nsoil;bare;0\r\n".encode())
    append_class(path, "cow", role="living")
    assert append_class(path, "maize", role="crop").roles == (None, "living", "crop")
    expected = "\ufeffName;Note;ID;role\r\nsoil;bare;0\r\ncow;;1;living\r\nmaize;;2;crop\r\n"
    assert path.read_bytes() == expected.encode()


@pytest.mark.parametrize(
    ("roles", "expected"),
    [
        (["drivable", "drivable"], "drivable"),
        (["drivable", None], None),
        (["drivable", "sky"], None),
        (["drivable", "crop"], "crop"),
        (["crop", "obstacle", None], "obstacle"),
        (["drivable", "obstacle", "living"], "living"),
        ([], None),
    ],
)
def test_merged_class_gets_the_most_cautious_role(roles, expected):
    assert merge_roles(roles) == expected


def test_roles_pass_through_a_mapping_unless_the_target_declares_roles():
    target = ClassSet.from_names(["Mensch", "Weg", "Feld", "SKY", "pedestrian path"])
    mapping = {"person": "Mensch", "farm road": "Weg", "tilled area": "Feld", "unharvested area": "Feld"}
    assert transfer_roles(FARM, target, mapping).roles == ("living", "drivable", "crop", "sky", None)
    declared = target.with_roles({"Feld": "obstacle"})
    assert transfer_roles(FARM, declared, mapping).roles == (None, None, "obstacle", None, None)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("person,People,bicyclist,farm_workers,children,person 2,Animal (large),person/animal", "living"),
        ("person lying,person_on_bike,person-occluded,human body,people and animals", "living"),
        ("pedestrian path,PedestrianCrossing,pedestrian_area,animal feed,human-made,personnel carrier", None),
        ("road,soil,drivable,crop,sky,obstacle", None),
    ],
)
def test_migration_marks_only_people_and_animals(names, expected):
    classes = read_stored_classes(ClassSet.from_names(names.split(",")).get_config(), 2)
    assert dict(zip(classes.names, classes.roles, strict=True)) == dict.fromkeys(classes.names, expected)


@pytest.mark.slow
def test_only_models_stored_without_roles_are_migrated(tmp_path):
    stored_path, old_path, new_path = (tmp_path / f"{name}.keras" for name in ("stored", "old", "new"))
    stored_path.write_bytes(lzma.decompress((STORED_DIRECTORY / "v2/models/paper.keras.xz").read_bytes()))
    with zipfile.ZipFile(stored_path) as source, zipfile.ZipFile(old_path, "w") as target:
        for name in source.namelist():
            content = source.read(name)
            target.writestr(
                name, content.replace(b'"crop"', b'"worker"') if name == "config.json" else content
            )
    model = ag.models.load(old_path)
    assert model.classes.roles == read_model_classes(old_path).roles == (None, "living", None)

    model.classes = model.classes.with_roles({"soil": "drivable", "worker": None})
    model.save(new_path)
    assert (
        ag.models.load(new_path).classes.roles
        == read_model_classes(new_path).roles
        == ("drivable", None, None)
    )


@pytest.mark.parametrize("name", ["farm", "offroad"])
def test_bundled_models_declare_roles(name):
    classes = read_model_classes(name)
    assert [classes.names[index] for index in classes.get_role_indices("living")] == ["person", "animal"]
    assert classes.get_role_indices("drivable") and classes.get_role_indices("obstacle")


def test_stored_model_of_version_3_keeps_its_declared_roles(tmp_path):
    path = tmp_path / "model.keras"
    path.write_bytes(lzma.decompress((STORED_DIRECTORY / "v3/models/paper.keras.xz").read_bytes()))
    classes = read_model_classes(path)
    assert dict(zip(classes.names, classes.roles, strict=True)) == {
        "soil": "drivable",
        "crop": "crop",
        "worker": None,
    }
