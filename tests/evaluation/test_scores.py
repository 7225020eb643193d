import pytest

from avalanche_isolation.evaluation.scores import (
    average_accuracy,
    backward_transfer,
    forward_transfer,
)

MATRIX = [
    [90, 20, 10],
    [70, 80, 40],
    [60, 85, 95],
]


def test_a_matrix_worked_by_hand():
    assert average_accuracy(MATRIX) == 80  # (60 + 85 + 95) / 3
    assert backward_transfer(MATRIX) == -12.5  # ((60 - 90) + (85 - 80)) / 2
    assert forward_transfer(MATRIX, [5, 12, 8]) == 20  # ((20 - 12) + (40 - 8)) / 2


def test_half_way_only_trained_experiences_count():
    assert average_accuracy(MATRIX[:2]) == 75
    assert backward_transfer(MATRIX[:2]) == -20
    assert forward_transfer(MATRIX[:2], [5, 12, 8]) == 8


def test_the_diagonal_and_the_last_row_give_acc_and_bwt():
    ends = [[90, None, None], [None, 80, None], MATRIX[2]]
    assert (average_accuracy(ends), backward_transfer(ends)) == (80, -12.5)
    assert forward_transfer(ends, [5, 12, 8]) is None


@pytest.mark.parametrize("matrix", [[], [[90]], [[90, None], [None, 80]]])
def test_transfer_needs_its_entries(matrix):
    assert backward_transfer(matrix) is None
    assert forward_transfer(matrix, []) is None
