"""For any input, the ops either raise an error that names the argument or keep their guarantees."""

import numpy as np
import tensorflow as tf
from skimage.measure import label as label_components

from agriseg_tf import ops
from tests.helpers.fuzzing import get_fuzz_iterations

EXTREME_COSTS = (
    0.0,
    -0.0,
    1e-45,
    -1e-38,
    1e-20,
    1e7,
    -1e7,
    1e20,
    -1e31,
    1e32,
    3e38,
    -3e38,
    np.inf,
    -np.inf,
    np.nan,
)
EXTREME_INDICES = -2, -1, 0, 1, 254, 255, 256, 2**31 - 1, -(2**31)
# Sizes around the SIMD width. The last is large enough to be split into bands.
SIZES = [(1, 1), (1, 9), (7, 1), (2, 4), (3, 8), (5, 17), (16, 33)] * 20 + [(0, 3), (70, 700)]
LABEL_COUNTS = [1, 2, 3, 7, 8, 9, 17] * 5 + [255]


def mutate_array(array, rng):
    array, numpy_rng = np.array(array), np.random.default_rng(rng.getrandbits(32))
    axis, choice = rng.randrange(max(array.ndim, 1)), rng.random()
    if choice < 0.1 and array.ndim:
        longer = np.concatenate([array, array], axis)
        shorter = array.take(range(array.shape[axis] - 1), axis)
        return rng.choice([longer, shorter, array.ravel(), array[None], array.swapaxes(axis, -1)])
    if array.dtype.kind != "f":
        values = EXTREME_INDICES if array.dtype.kind == "i" else (True, False)
    elif choice < 0.3:
        return array * rng.choice([-1, 1e-40, 1e-8, 1e8, 1e30])
    elif choice < 0.4:
        return np.round(array)  # Produces many ties.
    else:
        values = EXTREME_COSTS
    fraction = rng.choice([1 / max(array.size, 1), 0.05, 1])
    return np.where(numpy_rng.random(array.shape) < fraction, rng.choice(values), array).astype(array.dtype)


def test_alpha_expansion_rejects_or_solves_mutated_inputs(make_case):
    solved_count = 0
    for rng in get_fuzz_iterations(60):
        (height, width), count = rng.choice(SIZES), rng.choice(LABEL_COUNTS)
        count = count if height * width * count**2 < 1e6 else 2
        case = make_case(rng.getrandbits(32), rng.choice([1, 3]), height, width, count, rng.random() < 0.5)
        numpy_rng, arguments = np.random.default_rng(rng.getrandbits(32)), dict(case.arguments)
        if "weights" in arguments and rng.random() < 0.3:
            # Symmetric tables take another path.
            arguments["tables"] = arguments["tables"] + arguments["tables"].swapaxes(1, 2)
        if rng.random() < 0.5:
            arguments["initial"] = numpy_rng.integers(0, count, case.shape)
        if rng.random() < 0.5:
            arguments["present"] = numpy_rng.random(case.shape) < 0.8
        with np.errstate(all="ignore"):
            for name in rng.choices(list(arguments), k=rng.randint(1, 2)):
                arguments[name] = mutate_array(arguments[name], rng)
        try:
            initial_labels = ops.alpha_expansion(**arguments, max_sweeps=0).numpy()
        except tf.errors.InvalidArgumentError as error:
            assert any(name in error.message for name in arguments)
            continue
        if any(np.shape(arguments[name]) != value.shape for name, value in case.arguments.items()):
            ops.energy(
                initial_labels, **{name: arguments[name] for name in case.arguments}
            )  # `energy` accepts the same layouts.
            continue
        try:
            labels = ops.alpha_expansion(**arguments, max_sweeps=rng.choice([1, None, None])).numpy()
        except tf.errors.InvalidArgumentError as error:
            assert (
                "forbids the labels" in error.message
                and np.isinf(compute_terms(arguments, initial_labels)).any()
            )
            continue
        present = arguments.get("present", np.ones(labels.shape, bool))
        assert np.array_equal(labels == 255, ~present) and labels.shape == arguments["unary"].shape[:-1]
        assert np.isfinite(np.take_along_axis(arguments["unary"][present], labels[present][:, None], 1)).all()
        before, after = (compute_terms(arguments, labelling) for labelling in (initial_labels, labels))
        assert np.isfinite(after).all()
        changed = before != after
        assert (after - before)[changed].sum() <= 1e-5 * np.abs([after, before])[:, changed].sum() + 1e-30
        solved_count += 1
    assert solved_count >= 20


def compute_terms(arguments, labels):
    """Compute each node's and edge's cost in float64, so that no float32 product overflows."""
    unary, tables = arguments["unary"], arguments["tables"]
    batch, nodes = len(labels), np.prod(labels.shape[1:], dtype=int)
    if "edges" in arguments:
        edges = arguments["edges"]
        endpoint_labels = (
            np.take_along_axis(labels, edges.clip(0).reshape(batch, 2 * edges.shape[1]), 1)
            if nodes
            else edges
        )
        first, second = np.moveaxis(np.where(edges < 0, 255, endpoint_labels.reshape(edges.shape)), -1, 0)
    else:
        padded = np.pad(labels, ((0, 0), (0, 1), (0, 1)), constant_values=255)
        second = np.stack([padded[:, :-1, 1:], padded[:, 1:, :-1]], -1)
        first = np.broadcast_to(labels[..., None], second.shape)
    is_present, is_used = labels != 255, (first != 255) & (second != 255)
    if "weights" in arguments:
        factors = np.array(
            [arguments["weights"][is_used], tables[:, first[is_used], second[is_used]].T], float
        )
        pairs = np.where(factors.all(0), factors, 0).prod(0)  # 0 times infinity is 0.
    else:
        pairs = tables[(*np.nonzero(is_used), first[is_used], second[is_used])]
    return np.concatenate([unary[(*np.nonzero(is_present), labels[is_present])], pairs.ravel()], dtype=float)


def test_superpixels_rejects_or_segments_mutated_inputs():
    segmented_count = 0
    for rng in get_fuzz_iterations(100):
        numpy_rng = np.random.default_rng(rng.getrandbits(32))
        images = np.float32(numpy_rng.uniform(0, 255, (rng.choice([1, 2]), *rng.choice(SIZES), 3)))
        count = rng.choice([*EXTREME_INDICES, 2, 5, 30, 1000])
        options = {
            "compactness": rng.choice([*EXTREME_COSTS, *[10.0] * 15]),
            "iterations": rng.choice([0, 1, 3, 10]),
        }
        with np.errstate(all="ignore"):
            images = mutate_array(images, rng)
        try:
            regions = ops.superpixels(images, count, **options).numpy()
        except tf.errors.InvalidArgumentError as error:
            assert any(name in error.message for name in ("images", "count", *options))
            continue
        assert regions.shape == images.shape[:-1]
        for frame in regions if regions.size else ():
            components = label_components(frame, background=-1, connectivity=1)
            assert np.array_equal(components - 1, frame) and frame.max() < count
        segmented_count += 1
    assert segmented_count >= 10
