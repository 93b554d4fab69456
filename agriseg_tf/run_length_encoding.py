"""Run-length encoding of label maps, which have far fewer runs than pixels."""

import numpy as np


def find_runs(*maps: np.ndarray, within_rows: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """Find the maximal runs of pixels over which none of `maps` changes.

    Args:
        maps: Arrays of the same shape.
        within_rows: Whether every run ends at the end of its row.

    Returns:
        The flat start index and the length of each run. `map.take(starts)` gives the values of the runs.

    Example:
        >>> [part.tolist() for part in find_runs(np.array([[5, 7], [7, 7]]))]
        [[0, 1], [1, 3]]
        >>> [part.tolist() for part in find_runs(np.array([[5, 7], [7, 7]]), within_rows=True)]
        [[0, 1, 2], [1, 1, 2]]
    """
    first_map, *other_maps = (values.ravel() for values in maps)
    is_run_start = np.ones(first_map.size, bool)
    np.not_equal(first_map[1:], first_map[:-1], out=is_run_start[1:])
    for flat_map in other_maps:
        is_run_start[1:] |= flat_map[1:] != flat_map[:-1]
    if within_rows:
        is_run_start[:: max(1, maps[0].shape[-1])] = True
    starts = np.flatnonzero(is_run_start)
    return starts, np.diff(starts, append=first_map.size)
