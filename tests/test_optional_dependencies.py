import subprocess
import sys

import pytest

import agriseg_tf as ag

OPTIONAL_PACKAGES = "rosbags", "lz4", "rasterio", "onnx", "onnxruntime", "tf2onnx", "ai_edge_litert"
# None in `sys.modules` makes an import raise `ModuleNotFoundError`.
IMPORT_PUBLIC_MODULES = f"""
import importlib, sys
sys.modules.update(dict.fromkeys({OPTIONAL_PACKAGES}))
for name in sys.argv[1:]:
    importlib.import_module("agriseg_tf." + name)
"""


@pytest.mark.slow
def test_public_modules_import_without_the_extras():
    names = [name for name in dir(ag) if not name.startswith("_")] + ["data.importers", "data.converters"]
    result = subprocess.run(
        [sys.executable, "-c", IMPORT_PUBLIC_MODULES, *names], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
