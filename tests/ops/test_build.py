import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from agriseg_tf import ops
from agriseg_tf.ops import library

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_c_api_declarations_match_the_installed_headers():
    # Two extern "C" declarations of one function do not compile unless they agree.
    header = ROOT / "custom_ops/tensorflow/c_api.h"
    functions = re.findall(r"^\S.*?\b(TF_\w+)\(", header.read_text(), re.MULTILINE)
    constants = re.findall(r"\b(TF_[A-Z0-9_]+) = (\d+)", header.read_text())
    assert functions
    assert constants
    source = [
        "#define IS_SLIM_BUILD",
        '#include "tensorflow/c/kernels.h"',
        '#include "tensorflow/c/ops.h"',
        *(f"using Declared{name} = decltype({name});" for name in functions),
        *(f"static_assert({name} == {value});" for name, value in constants),
        f'#include "{header}"',
    ]
    command = [os.environ.get("CXX", "c++"), "-std=c++17", "-fsyntax-only", "-xc++", "-"]
    result = subprocess.run(
        [*command, f"-I{tf.sysconfig.get_include()}"], input="\n".join(source), text=True, capture_output=True
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(("content", "message"), [(None, "is missing"), (b"no library", "does not load")])
def test_missing_library_error_explains_the_rebuild_and_energy_still_works(
    monkeypatch, tmp_path, content, message
):
    monkeypatch.setattr(library, "LIBRARY_PATH", tmp_path / "ops.so")
    monkeypatch.setattr(library, "load_op_library", library.load_op_library.__wrapped__)
    if content:
        library.LIBRARY_PATH.write_bytes(content)
    arguments = np.ones((1, 1, 2, 2)), np.ones((1, 1, 2, 2, 2, 2))
    with pytest.raises(ImportError, match=f"{message}.*build_ext --inplace"):
        ops.alpha_expansion(*arguments)
    assert ops.energy([[[0, 1]]], *arguments) == 3


@pytest.mark.parametrize("inplace", [False, True])
def test_compiler_failure_is_fatal_only_for_an_inplace_build(tmp_path, inplace):
    shutil.copy(ROOT / "setup.py", tmp_path)
    shutil.copytree(ROOT / "custom_ops", tmp_path / "custom_ops")
    result = subprocess.run(
        [sys.executable, "setup.py", "build_ext", *(["--inplace"] if inplace else [])],
        cwd=tmp_path,
        env=os.environ | {"CC": "false", "CXX": "false"},
        text=True,
        capture_output=True,
    )
    assert result.returncode == inplace, result.stderr
    assert ("installs without them" in result.stderr) != inplace
