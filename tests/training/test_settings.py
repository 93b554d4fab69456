import json
from dataclasses import fields
from pathlib import Path

import pytest

from agriseg_tf.errors import DataError
from agriseg_tf.training import RunFolder, Settings
from agriseg_tf.training.settings import RunRecord

STORED = Path(__file__).parent.parent / "stored"


def test_record_stores_every_setting():
    assert {field.name for field in fields(Settings)} < set(RunRecord.__struct_fields__)


@pytest.mark.parametrize(
    ("version", "data_version", "adaptive_length"), [("v1", 2, False), ("v2", 2, False), ("v3", 3, True)]
)
def test_stored_settings_select_their_rules(version, data_version, adaptive_length):
    record = RunFolder(STORED / version / "run").read_record()
    assert (record.data_version, record.adaptive_length) == (data_version, adaptive_length)


def test_invalid_setting_is_named(tmp_path):
    content = json.loads((STORED / "v3/run/settings.json").read_text())
    (tmp_path / "settings.json").write_text(json.dumps(content | {"epochs": "many"}))
    with pytest.raises(DataError, match=r"settings\.json.*epochs"):
        RunFolder(tmp_path).read_settings()
