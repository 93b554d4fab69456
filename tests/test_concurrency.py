import itertools
import os
import time

import pytest

from agriseg_tf import concurrency
from agriseg_tf.concurrency import map_in_threads
from agriseg_tf.io.text_files import write_text


def test_results_keep_their_order_and_read_ahead_is_bounded():
    items = itertools.count()
    results = map_in_threads(lambda n: time.sleep(0.002 * (n % 3)) or n * n, items, max_workers=2)
    assert list(itertools.islice(results, 10)) == [n * n for n in range(10)]
    assert next(items) <= 14


def test_an_error_in_the_last_item_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        list(map_in_threads(lambda n: 1 / n, [2, 1, 0]))


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/pod/job", {"pod/cpu.max": "50000 100000", "pod/job/cpu.max": "400000 100000"}, 1),
        (
            "4:cpu,cpuacct:/docker/1f\n0::/",
            {"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"},
            3,
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
        (None, {}, None),
    ],
)
def test_the_quota_of_cgroup_v1_and_v2(tmp_path, groups, files, expected):
    if groups:
        write_text(tmp_path / "proc/self/cgroup", groups + "\n")
    for name, text in files.items():
        write_text(tmp_path / "sys/fs/cgroup" / name, text + "\n")
    assert concurrency._read_cpu_quota(tmp_path) == expected


@pytest.mark.parametrize(("quota", "cores", "threads"), [(2, 2, "2"), (None, 64, None), (100, 64, None)])
def test_libraries_get_the_quota_unless_the_variable_is_set(monkeypatch, quota, cores, threads):
    monkeypatch.setattr(os, "environ", {"OMP_NUM_THREADS": "5"})
    monkeypatch.setattr(concurrency, "_get_visible_cpu_count", lambda: 64)
    monkeypatch.setattr(concurrency, "_read_cpu_quota", lambda: quota)
    concurrency.limit_threads_to_quota()
    assert concurrency.get_cpu_count() == cores and os.environ["OMP_NUM_THREADS"] == "5"
    assert os.environ.get("TF_NUM_INTRAOP_THREADS") == os.environ.get("OPENCV_FOR_THREADS_NUM") == threads
