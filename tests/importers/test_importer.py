import shutil
import threading
from pathlib import Path

import pytest
from PIL import Image

from agriseg_cli.commands import import_
from agriseg_cli.main import main
from agriseg_tf.camera import Camera
from agriseg_tf.classes import FARM
from agriseg_tf.data import load
from agriseg_tf.data.frame_metadata import FrameMetadata, write_metadata_file
from agriseg_tf.data.importers import FORMATS, import_dataset
from agriseg_tf.errors import DataError, UsageError


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_cli_choices_match_registered_formats():
    assert tuple(FORMATS) == import_.FORMATS


def test_cli_counts_and_lists_skipped_inputs(export, output, read_splits, capsys):
    export.write_pairs("a", "b", "truncated")
    export.prepare_path("images/truncated.jpg").write_bytes(
        export.prepare_path("images/truncated.jpg").read_bytes()[:900]
    )
    export.write_mask("masks/orphan.png")
    export.write_mask("masks/duplicate.png")
    shutil.copy(export.prepare_path("images/a.jpg"), export.prepare_path("images/duplicate.jpg"))
    for number in range(12):
        export.write_image(f"images/unannotated{number}.jpg")
    before = read_files(export.root)
    assert main(["import", str(export.root), "-o", str(output)]) == 0
    stdout = capsys.readouterr().out
    assert all(
        part in stdout
        for part in ("truncated.jpg", "orphan.png", "duplicate.jpg", "no annotation: 12", "2 more")
    )
    assert "unannotated11.jpg" in (output / "skipped.txt").read_text()
    assert read_splits(output) == {"a": "train", "b": "val"}
    assert read_files(export.root) == before


def test_zip_archive_imports_like_a_directory(export, output, tmp_path):
    export.write_pairs("a", "b")
    export.write_image("images/unannotated.jpg")
    export.write_text("__MACOSX/images/._a.jpg", "")
    archive = Path(shutil.make_archive(tmp_path / "export", "zip", export.root))
    result = import_dataset(archive, output)
    assert result.skipped == {"images with no annotation": [str(archive / "images" / "unannotated.jpg")]}
    assert sorted(path.name for path in output.glob("[!.]*")) == [
        "classes.csv",
        "skipped.txt",
        "train",
        "val",
    ]
    archive.write_bytes(archive.read_bytes()[:-40])
    with pytest.raises(DataError, match=r"export\.zip cannot be unzipped"):
        import_dataset(archive, output, overwrite=True)


def test_unknown_format_error_lists_requirements(export, output):
    export.write_image("a.jpg")
    with pytest.raises(DataError, match="labelme needs"):
        import_dataset(export.root, output)


def test_overwrite_is_required_and_never_replaces_the_source(export, output, read_splits):
    export.write_pairs("a", "b")
    import_dataset(export.root, output)
    (output / "notes.txt").write_text("user content")
    with pytest.raises(UsageError, match="overwrite"):
        import_dataset(export.root, output)
    export.prepare_path("images/b.jpg").unlink()
    import_dataset(export.root, output, overwrite=True)
    assert read_splits(output) == {"a": "train"}
    assert (output / "notes.txt").read_text() == "user content"
    for directory in (export.root, export.root / "images", export.root.parent):
        with pytest.raises(UsageError, match="inside"):
            import_dataset(export.root, directory, overwrite=True)


def test_mapping_merges_classes(export, second_export, output, read_masks):
    export.write_text("classes.txt", "oak\nhazel\nbonnet\nsoil")
    for stem, values in (("a", (0, 1)), ("b", (2, 3))):
        export.write_image(f"images/{stem}.jpg")
        export.write_mask(f"masks/{stem}.png", *values)
    table = (
        "\ufeffSource;Group\r\noak;tree/shrubbery\r\nhazel;tree/shrubbery\r\n;\r\nbonnet;void\r\nelm;tree\r\n"
    )
    second_export.write_text("groups.csv", table)
    result = import_dataset(export.root, output, mapping=second_export.root / "groups.csv")
    assert result.classes.names == ("tree/shrubbery", "soil")
    assert (result.classes.colors[0] == FARM.colors[FARM.names.index("tree/shrubbery")]).all()
    assert {stem: set(mask.flat) for stem, mask in read_masks(output).items()} == {
        "a": {"tree/shrubbery"},
        "b": {"void", "soil"},
    }
    assert result.notes == ["The mapping names classes that the source lacks: elm."]


def test_validation_split_is_contiguous_or_complete_recordings(export, second_export, output, read_splits):
    export.write_pairs(*(f"f{number}" for number in range(1, 21)))
    import_dataset(export.root, output)
    assert [stem for stem, split in read_splits(output).items() if split == "val"] == ["f18", "f19", "f20"]
    second_export.write_pairs(
        "GX010007_1", "GX020007_1", *(f"GX0{chapter}0008_{n}" for chapter in "12" for n in range(5))
    )
    import_dataset(second_export.root, output, overwrite=True)
    assert [stem for stem, split in read_splits(output).items() if split == "val"] == [
        "GX010007_1",
        "GX020007_1",
    ]


def test_duplicate_image_with_different_masks_stays_in_one_split(export, output, read_splits):
    export.write_pairs("a", "b", "c")
    shutil.copy(export.prepare_path("images/a.jpg"), export.prepare_path("images/c.jpg"))
    export.write_mask("masks/c.png", 1, 0)
    import_dataset(export.root, output)
    assert read_splits(output)["a"] == read_splits(output)["c"]


def test_duplicate_across_splits_stays_in_test(export, output, read_splits):
    for name, seed in (("train/a", "x"), ("train/b", None), ("test/c", "x")):
        export.write_image(f"{name}.jpg", seed)
        export.write_mask(f"{name}_mask.png")
    import_dataset(export.root, output)
    assert read_splits(output) == {"b": "train", "c": "test"}


@pytest.mark.parametrize("has_val_directory", [True, False])
def test_append_moves_no_frame_and_follows_recordings(
    export, second_export, output, read_splits, has_val_directory
):
    export.write_pairs(*(f"GH010001_{n}" for n in range(6)), "GH010002_0")
    export.write_text("classes.csv", "id,name\n0,soil\n1,crop")
    import_dataset(export.root, output) if has_val_directory else shutil.copytree(export.root, output)
    before, files = read_splits(output), read_files(output)
    second_export.write_pairs("GH020001_0", "GH020002_0", *(f"z{n}" for n in range(14)))
    second_export.write_text("classes.txt", "soil\ncrop")
    import_dataset(second_export.root, output, append=True)
    after = read_splits(output)
    assert before.items() < after.items()
    assert [stem for stem in after if after[stem] == "val"] == ["GH010002_0", "GH020002_0", "z12", "z13"]
    assert all(
        path.read_bytes() == files[path]
        for path in files
        if path.suffix != ".json" and ".agriseg" not in path.parts
    )

    again = import_dataset(second_export.root, output, append=True)
    assert (again.frames, read_splits(output)) == ({}, after)


def test_directory_named_test_is_appended_to_test(export, second_export, output):
    export.write_pairs("a", "b")
    second_export.write_image("test/c.jpg")
    second_export.write_mask("test/c_mask.png")
    import_dataset(export.root, output)
    assert import_dataset(second_export.root / "test", output, append=True).frames == {"test": 1}


def test_append_keeps_a_new_recording_in_one_split(export, second_export, output):
    export.write_pairs(*"abcdefg")
    second_export.write_pairs(*(f"GH010001_{n}" for n in range(8)))
    import_dataset(export.root, output)
    assert import_dataset(second_export.root, output, append=True).frames == {"train": 8}


def test_append_matches_classes_by_name_and_renames_colliding_stems(
    export, second_export, output, read_masks
):
    for builder, classes in ((export, "soil\ncrop"), (second_export, "weed\nsoil")):
        builder.write_pairs("a")
        builder.write_text("classes.txt", classes)
    import_dataset(export.root, output)
    result = import_dataset(second_export.root, output, append=True)
    assert result.classes.names == ("soil", "crop", "weed")
    assert {stem: (mask[0, 0], mask[0, -1]) for stem, mask in read_masks(output).items()} == {
        "a": ("soil", "crop"),
        "a-2": ("weed", "soil"),
    }


@pytest.mark.parametrize("field", ["images", "categories"])
def test_duplicate_coco_id_is_rejected(export, output, field):
    export.write_image("a.jpg")
    document = {
        "images": [{"id": 1, "file_name": "a.jpg"}],
        "categories": [{"id": 1, "name": "oak"}],
        "annotations": [],
    }
    document[field].append({"id": 1, "file_name": "b.jpg", "name": "hazel"})
    export.write_text("joined.json", document)
    with pytest.raises(DataError, match="id 1 to both"):
        import_dataset(export.root, output, unlabelled="void")


def test_yaml_class_names_are_not_parsed_as_booleans_or_numbers(export, output):
    export.write_image("images/a.jpg")
    export.write_text("labels/a.txt", "0 0 0 1 0 1 1\n1 0 0 0 1 1 1\n")
    export.write_text("data.yaml", "names: [no, 01]")
    assert import_dataset(export.root, output, unlabelled="void").classes.names == ("no", "01")


def test_macos_zip_archive_keeps_non_ascii_names(export, output, read_splits, tmp_path):
    export.write_pairs("maXXs")
    archive = Path(shutil.make_archive(tmp_path / "export", "zip", export.root))
    archive.write_bytes(archive.read_bytes().replace(b"maXXs", "maïs".encode()))
    import_dataset(archive, output)
    assert read_splits(output) == {"maïs": "train"}


@pytest.mark.parametrize("name", ["train/train.py", "images/other.jpg", "camera.json", "classes.csv"])
def test_overwrite_rejects_files_that_import_did_not_write(export, output, name):
    export.write_pairs("a", "b")
    (output / name).parent.mkdir(parents=True)
    (output / name).write_text("{}")
    for overwrite in (False, True):
        with pytest.raises(UsageError, match=name) as error:
            import_dataset(export.root, output, overwrite=overwrite)
        assert "overwrite=" not in str(error.value)
        assert read_files(output) == {output / name: b"{}"}


def test_overwrite_replaces_appended_frames(export, second_export, output, read_splits):
    export.write_pairs("a", "b")
    second_export.write_pairs("c")
    second_export.write_image("images/unannotated.jpg")
    import_dataset(export.root, output)
    import_dataset(second_export.root, output, append=True)
    import_dataset(export.root, output, overwrite=True)
    assert (set(read_splits(output)), (output / "skipped.txt").exists()) == ({"a", "b"}, False)


def test_concurrent_appends_keep_their_classes(export, tmp_path, output, read_masks):
    sources = [type(export)(tmp_path / name) for name in ("crop", "weed", "person")]
    for source in sources:
        source.write_pairs(source.root.name)
        source.write_text("classes.txt", f"soil\n{source.root.name}")
    import_dataset(sources[0].root, output)
    threads = [
        threading.Thread(target=import_dataset, args=(x.root, output), kwargs={"append": True})
        for x in sources[1:]
    ]
    for step in ("start", "join"):
        for thread in threads:
            getattr(thread, step)()
    assert {stem: mask[0, -1] for stem, mask in read_masks(output).items()} == {
        x.root.name: x.root.name for x in sources
    }


def test_names_that_differ_only_in_case_are_one_class(export, second_export, output):
    for builder, classes in ((export, "Tree\noak\nSoil"), (second_export, "SOIL\ntree")):
        builder.write_pairs(builder.root.name)
        builder.write_text("classes.txt", classes)
    assert import_dataset(export.root, output, mapping={"Oak": "TREE"}).classes.names == ("TREE", "Soil")
    assert import_dataset(second_export.root, output, append=True).classes.names == ("TREE", "Soil")


def test_renamed_undistorted_frames_recover_their_camera(export, second_export, tmp_path, output):
    camera = Camera.from_field_of_view((40, 60), (60, 90, 104))
    origins = {f"drive_0000{n}000": FrameMetadata("drive.mp4", n, "drive", None, camera) for n in (1, 2)}
    write_metadata_file(tmp_path / "frames", origins)
    export.write_pairs("drive_00001000_jpg.rf.0a1b")
    with pytest.raises(UsageError, match=r"`frames`.*`raw=True`"):
        import_dataset(export.root, output)
    import_dataset(export.root, output, raw=True)
    assert load(output).camera is None
    import_dataset(export.root, output, frames=tmp_path / "frames", overwrite=True)
    assert load(output).camera == camera
    second_export.write_pairs("drive_00002000_jpg.rf.2c3d")
    write_metadata_file(second_export.root, origins)
    import_dataset(second_export.root, output, append=True)
    assert sorted(f.metadata.time for frames in load(output).splits.values() for f in frames) == [1, 2]


def test_dropped_band_is_reported(export, output):
    export.write_mask("masks/a.png")
    Image.new("RGBA", (60, 40), (1, 2, 3, 4)).save(export.prepare_path("images/a.tif"))
    assert list(import_dataset(export.root, output).skipped) == ["bands other than red, green and blue"]
