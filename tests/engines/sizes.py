"""Sizes that the tests of both engines share."""

from pytest_flops import spec

WIDTH, ROWS = 16, 4
U = 2 * ROWS * WIDTH * WIDTH  # one product of X and W
X, W = spec(ROWS, WIDTH), spec(WIDTH, WIDTH)


def matmul(report):
    return report.matmul.forward, report.matmul.backward
