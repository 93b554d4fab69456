import os
import shutil

import numpy as np
import pytest

from agriseg_tf.pipeline.cache import get_writable_cache_directory, load_or_compute, trim_cache


@pytest.fixture
def read_entry(tmp_path, monkeypatch):
    """Reads the entry for an integer. Its attribute `computed` lists the cache misses."""
    monkeypatch.setenv("AGRISEG_CACHE", str(tmp_path / "cache"))

    def read_entry(key):
        return load_or_compute(
            (key,), lambda: read_entry.computed.append(key) or np.full(1000, key, np.uint8)
        )

    read_entry.computed = []
    return read_entry


CORRUPTIONS = {
    "truncated": lambda content, _: content[:500],
    "empty": lambda content, _: b"",
    "one flipped bit": lambda content, _: content[:600] + bytes([content[600] ^ 1]) + content[601:],
    "another entry": lambda _, other_content: other_content,
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_entry_is_rebuilt_once(read_entry, tmp_path, corruption):
    read_entry(1), read_entry(1)
    [path] = tmp_path.rglob("*.npy")
    read_entry(2)
    [other_path] = set(tmp_path.rglob("*.npy")) - {path}
    path.write_bytes(CORRUPTIONS[corruption](path.read_bytes(), other_path.read_bytes()))
    os.utime(path, (1, 1))
    assert (read_entry(1) == 1).all() and (read_entry(1) == 1).all()
    assert read_entry.computed == [1, 2, 1]


def test_deleting_the_cache_during_a_run_only_causes_misses(read_entry, tmp_path):
    read_entry(1)
    shutil.rmtree(tmp_path / "cache")
    assert read_entry(1)[0] == read_entry(1)[0] == 1 and read_entry.computed == [1, 1]


def test_cache_that_cannot_be_created_is_replaced_by_a_temporary_one(read_entry, tmp_path, capsys):
    (tmp_path / "cache").write_text("a file")
    assert read_entry(1)[0] == read_entry(1)[0] == 1 and read_entry.computed == [1]
    trim_cache()
    assert capsys.readouterr().err.count("AGRISEG_CACHE") == 1
    assert not get_writable_cache_directory().is_relative_to(tmp_path)


def test_trim_evicts_the_least_recently_used_entry(read_entry, tmp_path):
    read_entry(1), read_entry(2)
    for path in tmp_path.rglob("*.npy"):
        os.utime(path, (0, 0))
    read_entry(1)
    trim_cache(1500)
    read_entry(1), read_entry(2)
    assert read_entry.computed == [1, 2, 2]


def test_trim_retains_footage_that_a_run_may_still_be_reading(tmp_path, monkeypatch):
    monkeypatch.setenv("AGRISEG_CACHE", str(tmp_path))
    old, new = (tmp_path / "footage" / name for name in ("0a-500", "0b-500"))
    for directory in (old, new):
        directory.mkdir(parents=True)
        (directory / "0.jpg").write_bytes(bytes(1000))
    os.utime(old, (0, 0))
    trim_cache(2000)
    assert old.exists()
    trim_cache(0)
    assert new.exists() and not old.exists()
