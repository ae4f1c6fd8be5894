import numpy as np

from nntrainer_cli.tasks.box_decoding import compute_iou, decode_detections


def test_iou_of_overlapping_disjoint_and_empty_boxes():
    boxes = np.array([[0, 0, 2, 2], [1, 0, 3, 2], [5, 5, 6, 6], [1, 1, 1, 1]], np.float32)
    np.testing.assert_allclose(compute_iou(boxes[[0, 3]], boxes), [[1, 1 / 3, 0, 0], [0, 0, 0, 0]])


def test_centres_are_the_centroids_of_peaks_and_equal_neighbours_give_one():
    output = np.zeros((2, 4, 5), np.float32)
    output[0, 1, 1:3] = 0.5
    output[:, 2, 1] = 0.4, 0.9
    output[0, 3, 4] = 0.29
    expected = [[1, 0.2, 0.5, 0.4, 0.75, 0.9], [0, 0.3, 0.25 + 1 / 9, 0.5, 0.5 + 1 / 9, 0.5]]
    np.testing.assert_allclose(decode_detections(output, 2, 0.3), expected, rtol=1e-6)
    np.testing.assert_allclose(decode_detections(output, 2, 0.3, max_count=1), expected[:1], rtol=1e-6)
    assert decode_detections(output, 2, 0.95).shape == (0, 6)


def test_a_suppressed_box_suppresses_no_other_and_classes_are_independent():
    output = np.zeros((6, 1, 20), np.float32)
    output.T[..., 2:] = 0.5, 0.5, np.sqrt(0.4), 1
    output[0, 0, [6, 8, 10]] = 0.9, 0.8, 0.7
    output[1, 0, 8] = 0.6
    detections = decode_detections(output, 2, 0.3)
    expected = [[0, 0.125, 0, 0.525, 1, 0.9], [0, 0.325, 0, 0.725, 1, 0.7], [1, 0.225, 0, 0.625, 1, 0.6]]
    np.testing.assert_allclose(detections, expected, atol=1e-6)
