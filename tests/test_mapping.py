import numpy as np
import pytest

from agriseg_tf.errors import DataError
from agriseg_tf.mapping import join, read_mapping


def read_mapping_text(tmp_path, text):
    (tmp_path / "mapping.csv").write_text(text, "utf-8")
    return read_mapping(tmp_path / "mapping.csv")


def test_classes_match_by_name_and_mapping_and_unmatched_ones_are_reported():
    mapping = {"Oak": "TREE", "hazel": "tree", "bonnet": "Void", "cow": "animal", "elm": "tree"}
    joined = join(["Sky", "oak", "hazel", "car", "bonnet", "cow"], ["tree", "sky", "soil"], mapping)
    assert joined.lookup_table[[0, 1, 2, 3, 4, 5, 255]].tolist() == [1, 0, 0, 255, 255, 255, 255]
    assert (joined.unmatched_sources, joined.unmatched_targets, joined.unused_entries) == (
        ("car", "cow (mapped to animal)"),
        ("soil",),
        ("elm",),
    )
    np.testing.assert_array_equal(np.array([1, 2, 4, 8, 16, 32]) @ joined.matrix, [6, 1, 0])
    assert len(joined.get_warnings()) == 3
    assert join(["a"], ["A"]).get_warnings() == []


def test_exact_name_takes_precedence_and_ambiguous_case_matches_nothing():
    assert join(["Tree", "tree", "TREE"], ["tree", "Tree"]).lookup_table[:3].tolist() == [1, 0, 255]


def test_a_mapping_may_swap_two_classes():
    assert join(["a", "b"], ["a", "b"], {"a": "b", "b": "a"}).lookup_table[:2].tolist() == [1, 0]


@pytest.mark.parametrize(
    "text",
    [
        "oak;tree\nhazel;TREE\n",
        "Old,New\noak,tree\nhazel,tree,\n",
        "\ufeffsep=;\r\nOur classes;\r\n\r\nGroup;Note;Source\r\ntree;old;oak\r\n;;\r\ntree;;hazel\r\n",
    ],
)
def test_spreadsheet_dialects_give_the_same_mapping(tmp_path, text):
    assert read_mapping_text(tmp_path, text) == {"oak": "tree", "hazel": "tree"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "maps no class"),
        ("source,group\n,\n", "maps no class"),
        ("oak,tree\noak,bush", "both 'tree' and 'bush'"),
        ("oak,tree\nhazel,", "Line 2"),
        ("fence, hedge,barrier", "Line 1"),
        ("source,group\nfence, hedge,barrier", "Line 2"),
    ],
)
def test_invalid_mapping_is_rejected_with_file_and_cause(tmp_path, text, cause):
    with pytest.raises(DataError, match=f"mapping.csv.*{cause}"):
        read_mapping_text(tmp_path, text)
