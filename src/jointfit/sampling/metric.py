"""The linear change of variables that whitens the parameters.

    θ = origin + C x,    where C C' estimates the posterior covariance of θ.

So x is roughly standard normal, as z already is. Moving in x with unit masses is the same as
Hamiltonian Monte Carlo with the dense mass matrix (C C')⁻¹ (Neal 2011, "MCMC using Hamiltonian
dynamics"). The centres' coordinates come last in θ. Their own transport has whitened them, so C
leaves them out, and its size does not grow with their number.
"""

from typing import NamedTuple

import numpy as np

from jointfit.catalog.backend import Array, namespace


class Metric(NamedTuple):
    origin: Array  # [coordinate]
    cholesky: Array  # C, for the population's parameters. It need not be triangular.

    def theta(self, x: Array) -> Array:
        return self.origin + _times_leading(x, self.cholesky.T)

    def whiten(self, theta: np.ndarray) -> np.ndarray:
        """The x of this θ."""
        return np.asarray(_times_leading(theta - self.origin, np.linalg.inv(self.cholesky).T))

    def gradient_in_x(self, grad_theta: Array) -> Array:
        return _times_leading(grad_theta, self.cholesky)

    @property
    def covariance(self) -> np.ndarray:
        return np.asarray(self.cholesky @ self.cholesky.T)

    @property
    def axes(self) -> np.ndarray:
        """[parameter, coordinate]: a unit step in x for each of the population's parameters."""
        return np.eye(len(self.cholesky), len(self.origin))


def _times_leading(rows: Array, matrix: Array) -> Array:
    """rows @ matrix, where any coordinates beyond the matrix's size stay as they are."""
    count = len(matrix)
    if rows.shape[-1] == count:
        return rows @ matrix
    parts = [rows[..., :count] @ matrix, rows[..., count:]]
    return namespace(rows, matrix).concatenate(parts, -1)
