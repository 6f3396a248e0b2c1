"""Factorisations and solves, against the leading terms in docs/counting.md."""

import pytest
import torch
from torch import linalg, nn

from pytest_flops import spec

BATCH, M, N, SIDES = 2, 9, 6, 5
LU, QR = 2 * N**3 // 3, 2 * M * N**2 - 2 * N**3 // 3
SOLVE = N**2 * SIDES
PIVOTS = torch.arange(1, N + 1, dtype=torch.int32).expand(BATCH, N)

# name: a function of a square matrix, a tall one and right-hand sides; its FLOPs for each of them
CASES = {
    "cholesky": (lambda a, t, b: linalg.cholesky(a), N**3 // 3),
    "ldl": (lambda a, t, b: linalg.ldl_factor_ex(a), N**3 // 3),
    "lu": (lambda a, t, b: linalg.lu_factor(t), M * N**2 - N**3 // 3),
    "wide lu": (lambda a, t, b: linalg.lu(t.mT), M * N**2 - N**3 // 3),
    "det": (lambda a, t, b: linalg.det(a), LU),
    "slogdet": (lambda a, t, b: linalg.slogdet(a), LU),
    "r alone": (lambda a, t, b: linalg.qr(t, mode="r"), QR),
    "geqrf": (lambda a, t, b: torch.geqrf(t), QR),
    "qr": (lambda a, t, b: linalg.qr(t), 2 * QR),
    "inverse": (lambda a, t, b: linalg.inv(a), 2 * N**3),
    "cholesky inverse": (lambda a, t, b: torch.cholesky_inverse(a), 2 * N**3 // 3),
    "triangular solve": (lambda a, t, b: linalg.solve_triangular(a, b, upper=True), SOLVE),
    "solve from the right": (
        lambda a, t, b: linalg.solve_triangular(a, b.mT, upper=True, left=False),
        SOLVE,
    ),
    "older triangular solve": (lambda a, t, b: torch.triangular_solve(b, a), SOLVE),
    "cholesky solve": (lambda a, t, b: torch.cholesky_solve(b, a), 2 * SOLVE),
    "lu solve": (lambda a, t, b: linalg.lu_solve(a, PIVOTS, b), 2 * SOLVE),
    "solve": (lambda a, t, b: linalg.solve(a, b), LU + 2 * SOLVE),
    "reflections": (lambda a, t, b: torch.ormqr(t, a[:, 0], t[..., :SIDES]), 4 * M * N * SIDES),
    "least squares": (
        lambda a, t, b: linalg.lstsq(t, t[..., :SIDES]),
        QR + 4 * M * N * SIDES + SOLVE,
    ),
    "svd": (lambda a, t, b: linalg.svd(t), 14 * M * N**2 + 8 * N**3),
    "pseudo-inverse": (lambda a, t, b: linalg.pinv(t), 14 * M * N**2 + 8 * N**3),
    "singular values": (lambda a, t, b: linalg.svdvals(t), 4 * M * N**2 - 4 * N**3 // 3),
    "eigh": (lambda a, t, b: linalg.eigh(a), 9 * N**3),
    "eigvalsh": (lambda a, t, b: linalg.eigvalsh(a), 4 * N**3 // 3),
    "eig": (lambda a, t, b: linalg.eig(a), 25 * N**3),
    "eigvals": (lambda a, t, b: linalg.eigvals(a), 10 * N**3),
    "exponential": (lambda a, t, b: linalg.matrix_exp(a), 12 * N**3),
}


@pytest.mark.filterwarnings("ignore:torch.triangular_solve")
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("dtype", "factor"), [(torch.float32, 1), (torch.complex64, 4)])
def test_leading_term(count, name, dtype, factor):
    function, flops = CASES[name]
    operands = (
        nn.Parameter(torch.eye(*shape, dtype=dtype).repeat(BATCH, 1, 1), requires_grad=False)
        for shape in [(N, N), (M, N), (N, SIDES)]
    )
    report = count(function, *operands)
    assert (report.forward, report.uncounted) == (BATCH * factor * flops, [])


@pytest.mark.parametrize("function", [torch.logdet, linalg.det, linalg.cholesky_ex])
def test_matrices_of_one_element_are_not_free(count, function):
    assert count(function, spec(100, 1, 1, fill=2)).forward == 100
