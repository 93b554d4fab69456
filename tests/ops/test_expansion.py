import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

from agriseg_tf import ops
from agriseg_tf.ops import expansion, library


def test_no_expansion_move_improves_the_result(make_case):
    case = make_case(batch=8)
    present = np.random.default_rng(1).random(case.shape) > 0.15
    labels = ops.alpha_expansion(**case.arguments, present=present).numpy()
    assert labels.dtype == np.int32
    np.testing.assert_array_equal(labels == 255, ~present)
    assert (labels != case.arguments["unary"].argmin(-1))[present].any()
    for frame, energy in enumerate(case.compute_energies(labels)):
        assert case.find_best_expansion_energy(frame, labels[frame].ravel()) > energy - 1e-5


def test_energy_never_increases_with_non_metric_tables(make_case):
    case = make_case(batch=20, metric=False)
    initial_labels = np.random.default_rng(1).integers(0, 4, case.shape)
    runs = [
        solve(**case.arguments, initial=initial_labels)
        for solve in (expansion.solve_without_local_search, ops.alpha_expansion)
    ]
    runs.insert(0, ops.alpha_expansion(**case.arguments, initial=initial_labels, max_sweeps=0))
    np.testing.assert_array_equal(runs[0], initial_labels)
    energy_changes = np.diff([case.compute_energies(labels) for labels in runs], axis=0)
    assert (energy_changes < 1e-5).all()
    assert (energy_changes.mean(1) < -0.1).all()


def test_default_initial_labels_minimise_the_unary_and_the_result_is_a_fixed_point(make_case):
    arguments = make_case().arguments
    np.testing.assert_array_equal(
        ops.alpha_expansion(**arguments, max_sweeps=0), arguments["unary"].argmin(-1)
    )
    labels = ops.alpha_expansion(**arguments)
    np.testing.assert_array_equal(ops.alpha_expansion(**arguments, initial=labels), labels)


def test_forbidden_label_is_replaced_even_in_the_initial_labels(make_case):
    case = make_case()
    case.arguments["unary"][..., 1] = np.inf
    for max_sweeps in (0, None):
        labels = ops.alpha_expansion(
            **case.arguments, initial=np.ones(case.shape, int), max_sweeps=max_sweeps
        )
        assert 1 not in labels.numpy()


def test_zero_tables_give_the_unary_argmin(make_case):
    arguments = make_case().arguments
    arguments["tables"] = np.zeros_like(arguments["tables"])
    np.testing.assert_array_equal(ops.alpha_expansion(**arguments), arguments["unary"].argmin(-1))


@pytest.mark.parametrize(
    "size", [{"labels": 1}, {"height": 1, "width": 1}, {"batch": 0}, {"height": 0}, {"labels": 255}], ids=str
)
def test_extreme_sizes(make_case, size):
    case = make_case(**size)
    labels = ops.alpha_expansion(**case.arguments)
    assert labels.shape == case.shape
    initial_labels = case.arguments["unary"].argmin(-1)
    np.testing.assert_allclose(ops.energy(labels, **case.arguments), case.compute_energies(labels), atol=1e-4)
    assert (case.compute_energies(labels) <= case.compute_energies(initial_labels)).all()


def test_a_graph_may_have_no_edges_and_a_grid_no_tables():
    unary = np.random.default_rng(0).normal(size=(2, 5, 3))
    labels = ops.alpha_expansion(unary, np.zeros((2, 0, 3, 3)), edges=np.zeros((2, 0, 2), int))
    np.testing.assert_array_equal(labels, unary.argmin(-1))
    labels = ops.alpha_expansion(unary[None], np.zeros((0, 3, 3)), np.zeros((1, 2, 5, 2, 0)))
    np.testing.assert_array_equal(labels[0], unary.argmin(-1))


def make_dynamic_specs(arguments):
    return {name: tf.TensorSpec([None] * value.ndim, value.dtype) for name, value in arguments.items()}


def test_traces_with_known_and_unknown_shapes(make_case):
    case = make_case()
    solve = tf.function(lambda arguments: ops.alpha_expansion(**arguments), autograph=False)
    assert solve.get_concrete_function(case.arguments).output_shapes == case.shape
    traced = solve.get_concrete_function(make_dynamic_specs(case.arguments))
    assert traced.output_shapes.as_list() == [None] * len(case.shape)
    tensors = tf.nest.map_structure(tf.constant, case.arguments)
    np.testing.assert_array_equal(traced(tensors), ops.alpha_expansion(**case.arguments))


def make_potts_arguments(size=(1, 3, 4), labels=3):
    unary = np.random.default_rng(0).normal(size=(*size, labels)).astype(np.float32)
    return {"unary": unary, "tables": 1 - np.eye(labels)[None], "weights": np.full((*size, 2, 1), 0.3)}


def test_runs_inside_a_saved_model(tmp_path):
    arguments = make_potts_arguments()
    module = tf.Module()
    module.solve = tf.function(
        lambda unary: ops.alpha_expansion(**arguments | {"unary": unary}),
        input_signature=[tf.TensorSpec((1, 3, 4, 3))],
        autograph=False,
    )
    tf.saved_model.save(module, str(tmp_path))
    labels = tf.saved_model.load(str(tmp_path)).solve(arguments["unary"])
    np.testing.assert_array_equal(labels, ops.alpha_expansion(**arguments))


def test_gradient_treats_the_labels_as_constant():
    arguments = make_potts_arguments()
    unary = arguments["unary"] = tf.Variable(arguments["unary"])
    with tf.GradientTape() as tape:
        labels = ops.alpha_expansion(**arguments)
        energy = ops.energy(labels, **arguments)
    np.testing.assert_array_equal(tape.gradient(energy, unary), tf.one_hot(labels, 3))


@pytest.mark.parametrize("size", [(1, 160, 320), (5, 30, 40)])
def test_labels_do_not_depend_on_threads_or_concurrent_calls(monkeypatch, size):
    arguments = make_potts_arguments(size)
    monkeypatch.setattr(library, "get_thread_limit", lambda: 1)
    expected = ops.alpha_expansion(**arguments)
    monkeypatch.setattr(library, "get_thread_limit", lambda: 3)
    with ThreadPoolExecutor(4) as pool:
        for labels in pool.map(lambda _: ops.alpha_expansion(**arguments), range(8)):
            np.testing.assert_array_equal(labels, expected)


def test_values_outside_the_graph_are_ignored():
    arguments = make_potts_arguments()
    present = np.ones((1, 3, 4), bool)
    present[0, 1, 1] = False
    expected = ops.alpha_expansion(**arguments, present=present)
    arguments["unary"][0, 1, 1] = arguments["weights"][0, 1, 1] = np.nan
    arguments["weights"][:, :, -1, 0] = arguments["weights"][:, -1, :, 1] = np.nan
    np.testing.assert_array_equal(ops.alpha_expansion(**arguments, present=present), expected)
    assert np.isfinite(ops.energy(expected, **arguments)).all()


def replace_element(array, index, value):
    array = array.copy()
    array[index] = value
    return array


VALID_ARGUMENTS = make_potts_arguments()
GRAPH_ARGUMENTS = {"unary": np.zeros((1, 5, 3)), "weights": np.ones((1, 1, 1))}
DENSE_TABLES = np.zeros((1, 3, 4, 2, 3, 3))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            {"unary": replace_element(VALID_ARGUMENTS["unary"], (0, 2, 1, 2), np.nan)},
            r"unary\[0, 2, 1, 2\] is nan",
        ),
        (
            {"unary": replace_element(VALID_ARGUMENTS["unary"], (0, 2, 1, 0), -np.inf)},
            r"unary\[0, 2, 1, 0\] is -inf",
        ),
        (
            {"unary": replace_element(VALID_ARGUMENTS["unary"], (0, 0, 3), np.inf)},
            r"unary\[0, 0, 3\] is \+inf for every",
        ),
        ({"unary": np.zeros((4, 3))}, r"unary has shape \(4, 3\)"),
        ({"unary": np.zeros((1, 3, 4, 0)), "tables": np.zeros((0, 0))}, "1 to 255 labels"),
        ({"unary": np.zeros((1, 3, 4, 256)), "tables": np.zeros((256, 256))}, "1 to 255 labels"),
        ({"unary": 1.0}, r"unary has shape \(\)"),
        (
            {"tables": replace_element(VALID_ARGUMENTS["tables"], (0, 1, 2), -np.inf)},
            r"tables\[0, 1, 2\] is -inf",
        ),
        ({"tables": np.zeros((3, 4))}, r"tables has shape \(3, 4\)"),
        ({"tables": replace_element(np.eye(3), (1, 2), np.nan)}, r"tables\[1, 2\] is nan"),
        ({"tables": DENSE_TABLES}, "tables has shape .* takes no weights"),
        (
            {"tables": DENSE_TABLES[:, :2], "weights": None},
            r"tables has shape .* must have shape \(1, 3, 4, 2, 3, 3\)",
        ),
        (
            {"unary": replace_element(VALID_ARGUMENTS["unary"][0], (2, 1, 2), np.nan)},
            r"unary\[2, 1, 2\] is nan",
        ),
        ({"tables": np.float32(-np.eye(3)), "weights": np.inf}, r"weights.* would cost -inf"),
        ({"tables": np.diag([np.inf] * 3), "weights": -1}, r"weights.* would cost -inf"),
        (
            {"unary": [[[0, np.inf, np.inf], [np.inf, 0, 0]]], "weights": np.inf},
            r"weights\[0, 0, 0\] forbids",
        ),
        (
            {"tables": replace_element(DENSE_TABLES, (0, 1, 2, 1, 0, 2), np.nan), "weights": None},
            r"tables\[0, 1, 2, 1, 0, 2\]",
        ),
        ({"tables": np.zeros((2, 3, 3)), "weights": None}, "tables has shape .* pass `weights`"),
        (
            {"weights": replace_element(VALID_ARGUMENTS["weights"], (0, 1, 2, 0), np.nan)},
            r"weights\[0, 1, 2, 0, 0\] is nan",
        ),
        ({"weights": np.ones((1, 3, 4, 2, 2))}, r"weights .* must have shape \(1, 3, 4, 2, 1\)"),
        ({"initial": np.full((1, 3, 4), 3)}, r"initial\[0, 0, 0\] is 3"),
        ({"initial": np.full((1, 3, 4), 2**32)}, r"initial\[0, 0, 0\]"),
        ({"initial": np.full((1, 3, 4), 2**31, np.uint32)}, r"initial\[0, 0, 0\] is 2147483647"),
        ({"initial": np.zeros((1, 3, 4))}, "initial has type float64"),
        ({"initial": np.zeros((1, 4, 3), int)}, "initial has shape"),
        ({"present": np.ones((3, 4), bool)}, "present has shape"),
        ({"present": np.full((1, 3, 4), 0.1)}, "present has type float64"),
        ({"unary": VALID_ARGUMENTS["unary"] * 1j}, "unary has type complex64"),
        ({"weights": "strong"}, "weights has type string"),
        ({"tables": None}, "tables is a NoneType"),
        ({"initial": [[0], [0, 1]]}, "initial is a list"),
        ({"max_sweeps": -1}, "max_sweeps is -1"),
        ({"max_sweeps": 1.5}, "max_sweeps is 1.5"),
        (GRAPH_ARGUMENTS | {"edges": [[[0, 5]]]}, r"edges\[0, 0\] is \(0, 5\)"),
        (GRAPH_ARGUMENTS | {"edges": [[[0, -1]]]}, r"edges\[0, 0\] is \(0, -1\)"),
        (GRAPH_ARGUMENTS | {"edges": [[0, 1, 2]]}, r"edges has shape \(1, 3\)"),
    ],
)
def test_invalid_input_is_rejected_with_the_argument_name(overrides, message):
    with pytest.raises(tf.errors.InvalidArgumentError, match=message) as error_info:
        ops.alpha_expansion(**VALID_ARGUMENTS | overrides)
    assert re.fullmatch(
        r"(unary|tables|weights|edges|initial|present|max_sweeps)\b[^{}]*", str(error_info.value)
    )
    assert "[Op:" not in str(error_info.value)
