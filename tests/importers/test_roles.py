import pytest

from agriseg_tf.classes import ClassSet
from agriseg_tf.data.importers import import_dataset
from agriseg_tf.errors import DataError

CLASSES = "id,name,role\n0,soil,drivable\n1,person,living\n2,rock,\n3,track,drivable\n"


def read_roles(directory):
    classes = ClassSet.read(directory / "classes.csv")
    return dict(zip(classes.names, classes.roles, strict=True))


def write_polygon(export, class_name):
    export.write_image("a.jpg")
    shape = {"label": class_name, "points": [[0, 0], [30, 0], [0, 30]]}
    export.write_text("a.json", {"shapes": [shape], "imagePath": "a.jpg"})


@pytest.mark.parametrize("is_in_source", [True, False])
@pytest.mark.parametrize("source_format", ["folders", "labelme"])
def test_roles_come_from_the_class_list(export, second_export, output, source_format, is_in_source):
    export.write_pairs("a") if source_format == "folders" else write_polygon(export, "person")
    (export if is_in_source else second_export).write_text("classes.csv", CLASSES)
    classes = None if is_in_source else second_export.root / "classes.csv"
    import_dataset(export.root, output, classes=classes, unlabelled="soil")
    assert read_roles(output) == {"soil": "drivable", "person": "living", "rock": None, "track": "drivable"}


@pytest.mark.parametrize(
    ("mapping", "expected"),
    [
        ({"person": "Mensch", "track": "soil"}, {"Mensch": "living", "soil": "drivable", "rock": None}),
        ({"rock": "soil", "person": "track"}, {"soil": None, "track": "living"}),
    ],
)
def test_merged_class_gets_the_most_cautious_role(export, output, mapping, expected):
    export.write_pairs("a")
    export.write_text("classes.csv", CLASSES)
    import_dataset(export.root, output, mapping=mapping)
    assert read_roles(output) == expected


def test_undeclared_class_takes_the_role_of_its_target(export, second_export, output):
    write_polygon(export, "dirt")
    second_export.write_text("classes.csv", CLASSES)
    options = {"classes": second_export.root / "classes.csv", "mapping": {"dirt": "soil"}}
    import_dataset(export.root, output, unlabelled="void", **options)
    assert read_roles(output)["soil"] == "drivable"


def test_append_keeps_existing_roles_and_adds_new_ones(export, second_export, output):
    export.write_pairs("a")
    export.write_text("classes.csv", CLASSES)
    import_dataset(export.root, output)
    second_export.write_pairs("b")
    second_export.write_text(
        "classes.csv", "id,name,role\n0,person,\n1,cow,living\n2,rock,drivable\n3,soil,sky"
    )
    result = import_dataset(second_export.root, output, append=True)
    expected = {"soil": "drivable", "person": "living", "rock": None, "track": "drivable", "cow": "living"}
    assert read_roles(output) == expected
    assert sum("keeps its role" in note for note in result.notes) == 2


def test_append_gives_roles_to_a_dataset_without_any(export, second_export, output):
    for builder, classes in (
        (export, "id,name\n0,soil\n1,person"),
        (second_export, "id,name,role\n0,soil,drivable\n1,person,living"),
    ):
        builder.write_pairs("a")
        builder.write_text("classes.csv", classes)
        import_dataset(builder.root, output, append=builder is second_export)
    assert read_roles(output) == {"soil": "drivable", "person": "living"}


def test_unknown_role_is_rejected(export, output):
    export.write_pairs("a")
    export.write_text("classes.csv", "id,name,role\n0,soil,driveable\n1,person,")
    with pytest.raises(DataError, match=r"classes\.csv.*'driveable'"):
        import_dataset(export.root, output)
