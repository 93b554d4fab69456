import numpy as np
import pytest

from agriseg_tf import data
from agriseg_tf.classes import VOID
from agriseg_tf.errors import DataError, UsageError
from agriseg_tf.labeling import AnnotationStore, answer_review, encoder_loader
from agriseg_tf.labeling.active_learning import require_unfinished_frames
from agriseg_tf.labeling.annotation_store import UNLABELED
from agriseg_tf.labeling.query_strategy import FrameFeatures, QueryStrategy
from tests.labeling.server_client import wait_until


def test_queries_find_a_rare_class_across_frames():
    rng = np.random.default_rng(0)
    masks = rng.choice(3, (20, 12, 16), p=[0.6, 0.38, 0.02])
    features = 2 * np.eye(8)[masks] + rng.normal(0, 0.5, (*masks.shape, 8))
    labels = np.full(masks.shape, UNLABELED, np.uint8)
    for class_index in range(3):
        labels[tuple(np.argwhere(masks == class_index)[:3].T)] = class_index
    strategy, queries = QueryStrategy(features[:4], 20, seed=0), []
    for frame in range(20):
        strategy.add_frame(frame, FrameFeatures(features[frame]), labels[frame])
    for step in range(90):
        if step % 10 == 0:
            strategy.fit_classifier()
        queries.append(query := strategy.pop_query())
        assert labels[query] == UNLABELED
        labels[query] = masks[query]
        strategy.update_labels(query.frame, labels[query.frame], pytest.fail)
    assert np.mean([masks[query] == 2 for query in queries]) > 0.1
    assert len({query.frame for query in queries}) > 15
    known_labels, logits = strategy.compute_logits(FrameFeatures(features))
    assert np.mean(known_labels[logits.argmax(-1)][masks == 2] == 2) > 0.8


def test_predictions_start_at_the_prior_and_answers_correct_it():
    rng = np.random.default_rng(0)
    mask = rng.integers(0, 4, (20, 30))
    # The prior confuses class 2 with class 1, and does not know class 3.
    prior_labels = np.array([0, 1, 1, 0])[mask]
    grids = FrameFeatures(2 * np.eye(8)[mask] + rng.normal(0, 0.2, (*mask.shape, 8)), np.eye(4)[prior_labels])
    labels = np.full(mask.shape, UNLABELED, np.uint8)
    strategy = QueryStrategy([grids.features], 1, seed=0, prior_classes=[True, True, True, False])
    strategy.add_frame(0, grids, labels)

    def predict_labels():
        strategy.fit_classifier()
        known_labels, logits = strategy.compute_logits(grids)
        return known_labels[logits.argmax(-1)]

    np.testing.assert_array_equal(predict_labels(), prior_labels)
    for class_index in (2, 3):
        labels[tuple(np.argwhere(mask == class_index)[:3].T)] = class_index
    strategy.update_labels(0, labels, lambda: grids)
    assert np.mean(predict_labels() == mask) > 0.97


@pytest.mark.parametrize("size", [(1, 1), (3, 50), (40, 40)])
def test_each_candidate_is_asked_once_even_with_constant_features(size):
    labels, features = np.full(size, UNLABELED, np.uint8), np.zeros((10, 10, 4))
    labels[1:, : size[1] // 2] = VOID
    strategy, queries = QueryStrategy([features], 1), []
    strategy.add_frame("a", FrameFeatures(features), labels)
    candidate_count = strategy.remaining_candidate_count
    while strategy.is_queue_low or len(queries) < candidate_count:
        strategy.fit_classifier()
        queries += iter(strategy.pop_query, None)
    assert len(set(queries)) == len(queries) == candidate_count > 0
    assert all(labels[y, x] == UNLABELED for _, y, x in queries)


def test_agreement_equals_explicit_leave_one_out_regression():
    rng = np.random.default_rng(0)
    embeddings, contexts = rng.normal(0, 0.4, (2, 25, 5)).astype(np.float32)
    labels = rng.choice([0, 3, VOID], 25)
    scores, predictions = answer_review.compute_label_agreement(embeddings, contexts, labels)
    distances = [np.square(rows[:, None] - rows).sum(2) for rows in (embeddings, contexts)]
    kernel, targets = np.exp(-0.4 * distances[0] - 0.6 * distances[1]) + 0.1, labels[:, None] == [0, 3, VOID]
    for index in range(25):
        others = np.arange(25) != index
        weights = np.linalg.solve(kernel[others][:, others] + 0.5 * np.eye(24), targets[others])
        expected = kernel[index, others] @ weights
        assert scores[index] == pytest.approx(expected[targets[index]].item(), abs=1e-4)
        assert predictions[index] == [0, 3, VOID][expected.argmax()]


def test_answers_are_isolated_or_adjacent_pixels_but_not_strokes():
    labels = np.full((8, 8), UNLABELED, np.uint8)
    labels[0, 0], labels[2, 2:4], labels[5:7, 5:7] = VOID, (0, 1), 2
    assert answer_review.find_answers(labels).tolist() == [[0, 0], [2, 2], [2, 3]]
    nearly_finished = np.zeros((8, 8), np.uint8)
    nearly_finished[3, 3] = UNLABELED
    assert not len(answer_review.find_answers(nearly_finished))


def test_only_unlabeled_pixels_of_training_frames_are_asked(
    start_server, tmp_path, make_image, ground_truth, classes
):
    root = tmp_path / "splits"
    for seed, name in enumerate(("train/finished", "train/partial", "train/corrupt", "val/unlabeled")):
        data.write_image(root / f"{name.replace('/', '/images/')}.png", make_image(seed))
    data.write_mask(root / "train/masks/finished.png", ground_truth, classes)
    (root / "train/images/corrupt.png").write_bytes(b"truncated")
    store = AnnotationStore(root, classes)
    partial_frame = store.find_frame("partial")
    store.write_labels(partial_frame, np.where(ground_truth == 2, UNLABELED, ground_truth))
    client = start_server(directory=root)
    for _ in range(80):
        query = wait_until(lambda: client.fetch_json("query", b"")["query"])
        assert query["frame"] == partial_frame.key and ground_truth[query["y"], query["x"]] == 2
    status = client.fetch_json("learner")
    assert min(status["exampleCounts"]) >= 3 and "corrupt.png" in status["notices"][1]


def test_queries_use_color_when_the_encoder_fails(start_server, monkeypatch):
    def fail_to_load():
        raise DataError("No weights.")

    monkeypatch.setattr(encoder_loader, "FeatureEncoder", fail_to_load)
    client = start_server()
    assert wait_until(lambda: client.fetch_json("query", b"")["query"])
    assert "colour only" in client.fetch_json("learner")["notices"][0]


def test_finished_dataset_is_rejected_for_questions(root, classes, ground_truth):
    for index in range(3):
        data.write_mask(root / f"masks/drive_{index}.png", ground_truth, classes)
    store = AnnotationStore(root, classes)
    with pytest.raises(UsageError, match="no unfinished"):
        require_unfinished_frames(store)
    ground_truth[2:] = UNLABELED
    store.write_labels(store.find_frame("drive_2"), ground_truth)
    require_unfinished_frames(AnnotationStore(root))
