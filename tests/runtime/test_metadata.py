import json

import pytest

from agriseg_tf.runtime.metadata import FORMAT_VERSION, read_classes


def write_classes(directory, version, entries):
    (directory / "classes.json").write_text(json.dumps({"version": version, "classes": entries}))
    return directory


def test_roles_are_inferred_from_names_only_in_version_1(tmp_path):
    entries = read_classes(write_classes(tmp_path, 1, [{"name": "Person"}, {"name": "soil"}]))
    assert [entry["role"] for entry in entries] == ["living", None]
    entries = [{"name": "person", "role": None}, {"name": "Mensch", "role": "living"}]
    assert read_classes(write_classes(tmp_path, 2, entries)) == entries


def test_newer_or_corrupt_file_is_named(tmp_path):
    with pytest.raises(ValueError, match=rf"classes\.json has format version {FORMAT_VERSION + 1}"):
        read_classes(write_classes(tmp_path, FORMAT_VERSION + 1, []))
    (tmp_path / "classes.json").write_text('{"vers')
    with pytest.raises(ValueError, match=r"classes\.json is corrupt"):
        read_classes(tmp_path)
