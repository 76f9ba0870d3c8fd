"""Gaussian quadrature for an empirical distribution: a few weighted times that stand in for many.

With n nodes x and weights w,

    Σᵢ f(tᵢ) = Σₖ wₖ f(xₖ)    for every polynomial f of degree below 2n.

The weights are positive, and the nodes lie within the range of the times. The nodes are the
eigenvalues of the Jacobi matrix of the times' orthonormal polynomials (Golub and Welsch, 1969,
"Calculation of Gauss quadrature rules"), which the Lanczos process gives.
"""

import numpy as np


def gauss_for_sample(
    times: np.ndarray, count: int, masses: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Rising nodes, and weights with the same sum as the times' `masses`, which by default are 1.
    At least `count` times must differ."""
    masses = np.ones(len(times)) if masses is None else masses
    middle = times.mean()
    centred = times - middle
    # Their values at the times, multiplied by the masses' square roots. Each row has length 1.
    polynomials = np.zeros((count, len(times)))
    polynomials[0] = np.sqrt(masses / masses.sum())
    for degree in range(1, count):
        polynomial = centred * polynomials[degree - 1]
        for _ in range(2):  # The second pass removes what rounding leaves after the first.
            polynomial -= (polynomials @ polynomial) @ polynomials
        polynomials[degree] = polynomial / np.linalg.norm(polynomial)
    nodes, vectors = np.linalg.eigh((polynomials * centred) @ polynomials.T)
    return np.clip(middle + nodes, times.min(), times.max()), masses.sum() * vectors[0] ** 2
