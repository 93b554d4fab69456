import numpy as np
import pytest

from agriseg_tf.classes import VOID, ClassSet
from agriseg_tf.data import read_image, read_mask
from agriseg_tf.labeling import regions
from agriseg_tf.labeling.annotation_store import UNLABELED
from agriseg_tf.labeling.encoder_loader import FeatureEncoder
from agriseg_tf.labeling.proposals import LabelProposer, PriorPrediction
from agriseg_tf.labeling.regions import RegionGraph


def create_proposer(image, **options):
    return LabelProposer(image, RegionGraph.from_image(image), 3, **options)


def test_graph_matches_a_per_pixel_count(make_image, ground_truth):
    graph = RegionGraph.from_image(make_image())
    nodes, flat_nodes = graph.nodes, graph.nodes.ravel()
    expected_edges = {
        (min(pair), max(pair))
        for first, second in ((nodes[1:], nodes[:-1]), (nodes[:, 1:], nodes[:, :-1]))
        for pair in zip(first.ravel().tolist(), second.ravel().tolist(), strict=True)
        if pair[0] != pair[1]
    }
    assert set(map(tuple, graph.edges.tolist())) == expected_edges
    counts = np.transpose([np.bincount(flat_nodes, ground_truth.ravel() == label) for label in (0, 1)])
    fractions = counts / np.bincount(flat_nodes)[:, None]
    np.testing.assert_allclose(graph.compute_label_fractions(ground_truth, 2), fractions, atol=1e-6)
    np.testing.assert_allclose(graph.compute_means(ground_truth[..., None] == [0, 1]), fractions, atol=1e-5)


def test_one_stroke_per_class_labels_the_frame(make_image, ground_truth):
    proposer, labels = create_proposer(make_image()), np.full_like(ground_truth, UNLABELED)
    assert np.all(proposer.propose_labels(labels) == UNLABELED)
    labels[10:16, 20:26], labels[80:86, 20:26], labels[80:86, 70:76] = VOID, 1, 2
    assert np.mean(proposer.propose_labels(labels) == np.uint8([VOID, 1, 2])[ground_truth]) > 0.98


def test_one_answer_per_class_labels_the_frame(make_image, ground_truth):
    labels = np.full_like(ground_truth, UNLABELED)
    labels[[10, 80, 80], [20, 20, 70]] = 0, 1, 2
    assert np.mean(create_proposer(make_image()).propose_labels(labels) == ground_truth) > 0.98


def test_other_frames_give_proposals_and_clicks_override_them(make_image, ground_truth):
    proposer, labels = create_proposer(make_image(1)), np.full_like(ground_truth, UNLABELED)
    other_proposer = create_proposer(make_image(2))
    proposer.fit_prior(
        [other_proposer.extract_examples(ground_truth), other_proposer.extract_examples(labels)]
    )
    assert np.mean(proposer.propose_labels(labels) == ground_truth) > 0.98
    labels[70:90, 70:90] = 1
    assert np.mean(proposer.propose_labels(labels)[60:100, 60:100] == 1) > 0.9


def test_prediction_is_kept_exactly_until_it_is_corrected(make_image, ground_truth):
    predicted = np.where(ground_truth == 2, 1, ground_truth).astype(np.uint8)
    predicted[5:35, 81] = 2
    proposer = create_proposer(
        make_image(), prediction=PriorPrediction(predicted, np.eye(3)[predicted] * 0.7 + 0.1)
    )
    labels = np.full_like(ground_truth, UNLABELED)
    np.testing.assert_array_equal(proposer.propose_labels(labels), predicted)
    labels[70:90, 70:90] = 2
    proposal = proposer.propose_labels(labels)
    assert np.mean(proposal == ground_truth) > 0.9
    assert np.all(proposal[5:35, 81] == 2)


@pytest.mark.parametrize("size", [(1, 1), (1, 300), (9, 7), (700, 3)])
def test_uniform_and_tiny_frames_get_proposals(size):
    labels = np.full(size, UNLABELED, np.uint8)
    labels[0, 0] = 2
    proposer = create_proposer(np.zeros((*size, 3), np.uint8), features=np.zeros((2, 2, 4)))
    assert np.all(proposer.propose_labels(labels) == 2)


def test_downscaled_frame_gets_proposals_at_full_size(make_image, ground_truth, monkeypatch):
    monkeypatch.setattr(regions, "_MAX_AREA", ground_truth.size // 4)
    labels = np.where(np.arange(len(ground_truth))[:, None] % 30 < 5, ground_truth, UNLABELED)
    assert np.mean(create_proposer(make_image()).propose_labels(labels) == ground_truth) > 0.98


def test_unmatched_model_class_gets_no_proposal(make_image, ground_truth):
    scores = np.where(ground_truth[..., None] == 0, [0.9, 0, 0], [0.01, 0, 0])
    prediction = PriorPrediction(np.uint8([0, UNLABELED, UNLABELED])[ground_truth], scores)
    proposer, labels = (
        create_proposer(make_image(), prediction=prediction),
        np.full_like(ground_truth, UNLABELED),
    )
    np.testing.assert_array_equal(proposer.propose_labels(labels), prediction.labels)
    labels[70:90, 70:90] = 2
    assert np.mean(proposer.propose_labels(labels) == np.uint8([0, UNLABELED, 2])[ground_truth]) > 0.9


@pytest.mark.slow
def test_real_frame_takes_under_60_actions(real_data, hub_weights):
    from benchmarks.labeling_users import simulate_frame_clicks

    root = real_data / "camvid"
    path = min((root / "val/images").iterdir())
    image = read_image(path)
    mask = read_mask(root / f"val/masks/{path.stem}.png", ClassSet.read(root / "classes.csv"))
    proposer = LabelProposer(
        image, RegionGraph.from_image(image), 11, FeatureEncoder().compute_features(image)
    )
    superpixels = regions.compute_superpixels(image, regions.DEFAULT_REGION_COUNT)
    action_count, labels = simulate_frame_clicks(superpixels, mask, proposer.propose_labels)
    assert action_count < 60 and np.mean((labels == mask)[mask != VOID]) >= 0.9
