"""Downloads of pretrained weights, against a mock hub on loopback."""

import numpy as np
import pytest
from safetensors.numpy import save

from agriseg_tf.backbones import hub
from agriseg_tf.errors import DataError
from tests.helpers.hub_server import NEWEST_COMMIT, serve_mock_hub

NAME, REVISION = "someone/encoder", "a" * 40
WEIGHTS = save({"kernel": np.arange(1000, dtype=np.float32)})


def read_kernel(revision=REVISION):
    with hub.open_checkpoint(NAME, "an encoder", revision) as arrays:
        return arrays["kernel"].tolist()


def test_pinned_revision_is_downloaded_once(tmp_path):
    with serve_mock_hub(tmp_path, WEIGHTS) as server:
        assert hub.find_cached_weights(NAME, REVISION) is None
        assert read_kernel() == list(range(1000))
        assert set(server.requested_paths) == {f"/{NAME}/resolve/{REVISION}/model.safetensors"}
        server.requested_paths.clear()
        assert read_kernel() == list(range(1000)) and not server.requested_paths


@pytest.mark.parametrize(("failure_mode", "timeout"), [("stall", 0.05), ("break", 60)])
def test_interrupted_download_raises_and_retry_is_complete(tmp_path, failure_mode, timeout):
    with serve_mock_hub(tmp_path, WEIGHTS, timeout=timeout) as server:
        server.failure_mode = failure_mode
        with pytest.raises(DataError, match=f"could not be downloaded.*{REVISION}.*`weights`"):
            read_kernel()
    with serve_mock_hub(tmp_path, WEIGHTS):
        assert read_kernel() == list(range(1000))


def test_cached_main_branch_is_used_only_for_its_commit(tmp_path):
    with serve_mock_hub(tmp_path, WEIGHTS) as server:
        read_kernel(revision=None)
        server.requested_paths.clear()
        assert read_kernel(NEWEST_COMMIT) == list(range(1000)) and not server.requested_paths
        server.content, server.failure_mode = WEIGHTS[::-1], "break"
        with pytest.raises(DataError, match=f"could not be downloaded.*{REVISION}"):
            read_kernel()


def test_corrupt_download_names_the_file_to_remove(tmp_path):
    with serve_mock_hub(tmp_path, b"<html>Sign in</html>"), pytest.raises(DataError, match=r"Remove .*blobs"):
        read_kernel()
