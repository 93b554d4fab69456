import errno

import pytest

from agriseg_tf.errors import DataError
from agriseg_tf.io.atomic_write import write_atomically
from agriseg_tf.io.json_files import read_frame_list, read_json, write_json
from agriseg_tf.io.paths import list_files


def test_a_full_disk_keeps_the_old_file_and_names_it(tmp_path):
    path = tmp_path / "model.keras"
    path.write_text("old")
    with pytest.raises(OSError, match=r"model\.keras"), write_atomically(path) as partial:
        partial.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("model.keras", "old")]


def test_files_are_listed_in_natural_order_without_hidden_ones(tmp_path):
    for name in ("f10.JPG", "f2.jpg", "._f2.jpg", ".DS_Store", "notes.txt"):
        (tmp_path / name).touch()
    assert [path.name for path in list_files(tmp_path, {".jpg"})] == ["f2.jpg", "f10.JPG"]


def test_json_of_a_newer_version_is_rejected(tmp_path):
    write_json(tmp_path / "a.json", {"x": 1}, version=2)
    assert read_json(tmp_path / "a.json", version=2) == {"x": 1}
    with pytest.raises(DataError, match="Upgrade"):
        read_json(tmp_path / "a.json", version=1)


def test_a_name_in_another_encoding_survives_json(tmp_path):
    name = b"ma\xefs.mp4".decode(errors="surrogateescape")
    write_json(tmp_path / "a.json", {"video": name}, version=1)
    assert read_json(tmp_path / "a.json", version=1) == {"video": name}


def test_an_invalid_field_is_named_with_its_file(tmp_path):
    write_json(tmp_path / "a.json", {"frames": ["a", 3]}, version=1)
    with pytest.raises(DataError, match=r"a\.json is invalid.*frames\[1\]"):
        read_frame_list(tmp_path / "a.json")
