import numpy as np
import pytest
import tensorflow as tf

from agriseg_tf import ops


def draw_labels(case, seed):
    rng = np.random.default_rng(seed)
    return np.where(rng.random(case.shape) < 0.2, 255, rng.integers(0, 4, case.shape))


def test_energy_and_difference_match_the_reference_sums(make_case):
    case = make_case(metric=False)
    labels, other = draw_labels(case, 1), draw_labels(case, 2)
    np.testing.assert_allclose(ops.energy(labels, **case.arguments), case.compute_energies(labels), atol=1e-5)
    expected = case.compute_energies(labels) - case.compute_energies(other)
    np.testing.assert_allclose(ops.energy_difference(labels, other, **case.arguments), expected, atol=1e-5)


def compute_dense_energy(case, labels, unary, tables, weights=None):
    """Compute the energy from one-hot labels and every edge's full table."""
    if weights is not None:
        tables = tf.tensordot(weights, tables, 1)
    one_hot_labels = tf.one_hot(labels.reshape(len(labels), -1), 4)
    endpoint_labels = tf.einsum(
        "besn,bnl->sbel", tf.one_hot(case.edges, one_hot_labels.shape[1]), one_hot_labels
    )
    pairs = tf.einsum(
        "bei,beij,bej->b", endpoint_labels[0], tf.reshape(tables, case.tables.shape), endpoint_labels[1]
    )
    return tf.reduce_sum(tf.reshape(unary, one_hot_labels.shape) * one_hot_labels, [1, 2]) + pairs


@pytest.mark.filterwarnings("error:Converting sparse IndexedSlices")
def test_traced_gradients_are_dense_and_match_a_dense_reference(make_case):
    case = make_case(metric=False)
    labels, other = draw_labels(case, 1), draw_labels(case, 2)
    edges = case.arguments.pop("edges", None)
    costs = tf.nest.map_structure(tf.constant, case.arguments)

    def compute_gradients(function, costs):
        with tf.GradientTape() as tape:
            tape.watch(costs)
            loss = tf.reduce_sum(function(costs) * [1.0, 2.0, -3.0])
        return tape.gradient(loss, costs)

    def compute_actual(costs):
        return ops.energy_difference(labels, other, **costs, edges=edges) + ops.energy(
            other, **costs, edges=edges
        )

    dynamic_specs = {name: tf.TensorSpec([None] * cost.ndim) for name, cost in costs.items()}
    actual = tf.function(
        lambda costs: compute_gradients(compute_actual, costs),
        input_signature=[dynamic_specs],
        autograph=False,
    )(costs)
    for name, expected in compute_gradients(
        lambda costs: compute_dense_energy(case, labels, **costs), costs
    ).items():
        assert isinstance(actual[name], tf.Tensor)
        np.testing.assert_allclose(actual[name], expected, atol=1e-5)


POTTS = {"tables": 1 - np.eye(2)[None], "weights": np.ones((1, 1, 3, 2, 1))}


def test_forbidden_labels_count_only_when_chosen():
    unary = tf.Variable([[[[np.inf, 1.0], [np.inf, 2.0], [4.0, 8.0]]]])
    with tf.GradientTape() as tape:
        difference = ops.energy_difference([[[1, 255, 0]]], [[[1, 1, 1]]], unary, **POTTS)
    assert difference == -6
    np.testing.assert_array_equal(tape.gradient(difference, unary), [[[[0, 0], [0, -1], [1, -1]]]])
    assert ops.energy([[[0, 1, 1]]], unary, **POTTS) == np.inf


def test_small_difference_is_exact_despite_large_shared_terms():
    unary = [[[[1e9, 0], [1e9, 0], [0.25, 0]]]]
    assert ops.energy_difference([[[0, 0, 0]]], [[[0, 0, 1]]], unary, **POTTS) == -0.75


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"labels": [[[0, 2, 0]]]}, "labels runs from"),
        ({"labels": [[[0, -1, 0]]]}, "labels runs from"),
        ({"labels": [[0, 0, 0]]}, "labels has shape"),
        ({"labels": [[[0.5, 0, 0]]]}, "labels has type"),
        ({"unary": np.zeros((3, 2))}, "unary has shape"),
        ({"tables": np.zeros((1, 3, 3))}, "tables has shape"),
        ({"tables": np.zeros((3, 2, 2)), "weights": None}, "tables has shape"),
        ({"weights": np.ones((1, 3, 1, 2, 1))}, "weights has shape"),
        (
            {"labels": [[0, 0]], "unary": np.zeros((1, 2, 2)), "weights": [[[1.0]]], "edges": [[[0, 2]]]},
            "edges must hold",
        ),
    ],
)
def test_invalid_input_is_rejected_with_the_argument_name(overrides, message):
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"^{message}"):
        ops.energy(**{"labels": [[[0, 0, 0]]], "unary": np.zeros((1, 1, 3, 2))} | POTTS | overrides)
