"""`runtime` is copied to vehicles that have an old Python and few packages."""

import ast
import sys
from pathlib import Path

from agriseg_tf import runtime


def test_source_is_python_38_and_imports_only_numpy_opencv_and_onnx_runtime():
    modules = set()
    for path in Path(runtime.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"), feature_version=(3, 8))):
            if isinstance(node, ast.Import):
                modules |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                modules.add(node.module.partition(".")[0])
    assert modules - sys.stdlib_module_names == {"cv2", "numpy", "onnxruntime"}
