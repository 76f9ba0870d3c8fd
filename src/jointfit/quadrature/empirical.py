"""Gaussian quadrature for an empirical distribution: a few weighted times that stand in for many.

With n nodes x and weights w,

    Σᵢ f(tᵢ) = Σₖ wₖ f(xₖ)    for every polynomial f of degree below 2n.

The weights are positive, and the nodes lie within the range of the times. The nodes are the
eigenvalues of the Jacobi matrix of the times' orthonormal polynomials (Golub and Welsch, 1969,
"Calculation of Gauss quadrature rules"), which the Lanczos process gives.
"""

import numpy as np


def gauss_for_sample(times: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Rising nodes, and weights that sum to the number of times. At least `count` must differ."""
    middle = times.mean()
    centred = times - middle
    polynomials = np.zeros((count, len(times)))  # their values at the times, each of length 1
    polynomials[0] = len(times) ** -0.5
    for degree in range(1, count):
        polynomial = centred * polynomials[degree - 1]
        for _ in range(2):  # The second pass removes what rounding leaves after the first.
            polynomial -= (polynomials @ polynomial) @ polynomials
        polynomials[degree] = polynomial / np.linalg.norm(polynomial)
    nodes, vectors = np.linalg.eigh((polynomials * centred) @ polynomials.T)
    return np.clip(middle + nodes, times.min(), times.max()), len(times) * vectors[0] ** 2
