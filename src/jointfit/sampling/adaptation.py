"""Estimate the step size and the metric from the draws of warm-up.

The step is tuned by dual averaging (Hoffman and Gelman 2014, section 3.2). After t updates,

    log step = log first step − √t / γ × mean(target − acceptance),

and the answer is a weighted mean of those logs.

The metric is renewed by a factor F, so that C becomes C F. With gradients, F F' is the geometric
mean of the draws' covariance and the inverse of the mean curvature, which minimises the Fisher
divergence from a standard normal (Seyboldt, Carlson and Carpenter). Without them, it is the draws'
covariance alone.
"""

import numpy as np

# Dual averaging's t₀, κ and γ. The first two are as published. γ is three times as large, which is
# gentler, since every stage after the first starts near its answer.
_DAMPING_UPDATES = 10
_FORGETTING = 0.75
_GENTLENESS = 0.15

# A covariance from few draws is shrunk towards a guess, which counts as this many more draws:
_WHITE_DRAWS = 5  # for the guess that x is white already,
_WHITE_DRAWS_PER_PARAMETER = 0.25  # with these besides, if there is no curvature to help;
_CURVATURE_DRAWS_PER_PARAMETER = 10  # and for the measured curvature, which is far less noisy.

_LEAST_CURVATURE = 0.1  # so that no direction widens by more than about 3 times in one stage
_LONGEST_GRADIENT = 3  # times the median length. One gradient at a wall would swamp the rest.
# Noise alone gives sample variances up to (1 + √(parameters / draws))² (Marchenko and Pastur). Only
# this part of that root is allowed for, since a wide direction that is missed costs more.
_NOISE_ALLOWANCE = 0.7
_MOST_REACH = 4.0  # A path's cost grows with the reach, and one so wide is more likely a drift.
_LEAST_EIGENVALUE = 1e-12  # Below this, one is only rounding.
_LEAST_LENGTH = 1e-9  # It keeps gradients that are all 0 from being divided by 0.


class StepSize:
    """Dual averaging, with one step for each tuned move."""

    def __init__(self, step: np.ndarray, acceptance_target: np.ndarray, largest: float) -> None:
        self.updates = 0
        self._target = acceptance_target
        self._log_largest = np.log(largest)
        self._log_first = np.log(step)
        self._log_trial = self._log_first
        self._log_settled = self._log_first
        self._shortfall = np.zeros(len(step))

    @property
    def trial(self) -> np.ndarray:
        """The step to try next."""
        return np.asarray(np.exp(self._log_trial))

    @property
    def settled(self) -> np.ndarray:
        """The step to keep."""
        return np.asarray(np.exp(self._log_settled))

    def update(self, acceptance: np.ndarray) -> None:
        self.updates += 1
        latest = self._target - acceptance
        self._shortfall += (latest - self._shortfall) / (self.updates + _DAMPING_UPDATES)
        log_step = self._log_first - self._shortfall * np.sqrt(self.updates) / _GENTLENESS
        self._log_trial = np.minimum(log_step, self._log_largest)
        weight = self.updates**-_FORGETTING
        self._log_settled = self._log_settled + (self._log_trial - self._log_settled) * weight


def from_draws(x: np.ndarray, white_draws: float = 0) -> np.ndarray:
    """The factor that whitens these draws further, as if some more were white already."""
    size = x.shape[1]
    guess_draws = _WHITE_DRAWS + _WHITE_DRAWS_PER_PARAMETER * size + white_draws
    covariance = _shrunk_covariance(x, np.eye(size), guess_draws)
    # Chains that are stuck far apart would otherwise leave it singular, to within rounding.
    return np.linalg.cholesky(covariance + _LEAST_EIGENVALUE * np.diag(np.diag(covariance)))


def from_curvature(
    x: np.ndarray, grad_x: np.ndarray, curvature: np.ndarray, holds_z: bool
) -> tuple[np.ndarray, float]:
    """The factor that whitens these draws further, and the widest SD that then remains.

    With z held, the curvature alone shows how far θ can move, whatever the draws' spread.
    """
    count, size = x.shape
    factor = _power(_mean_curvature(grad_x, curvature), -0.5)
    if holds_z:
        return factor, 1.0
    # Where the curvature is 1, the geometric mean has the root of the draws' variance. So an SD
    # is split in two: the metric takes one fourth root of the variance, and the other remains.
    rescaled = np.linalg.solve(factor, x.T).T
    variances, axes = np.linalg.eigh(_shrunk_covariance(rescaled, np.eye(size), _WHITE_DRAWS))
    from_noise = (1 + _NOISE_ALLOWANCE * (size / count) ** 0.5) ** 2
    widths = np.maximum(variances / from_noise, 1) ** 0.25
    return factor @ (axes * widths), float(min(widths.max(), _MOST_REACH))


def _mean_curvature(grad_x: np.ndarray, curvature: np.ndarray) -> np.ndarray:
    """The gradients' covariance estimates it too, by the information identity. This pools both."""
    bends, axes = np.linalg.eigh(curvature)
    positive = axes * np.maximum(abs(bends), _LEAST_CURVATURE) @ axes.T
    lengths = np.linalg.norm(grad_x, axis=1, keepdims=True)
    longest = _LONGEST_GRADIENT * np.median(lengths) + _LEAST_LENGTH
    shortened = grad_x / np.maximum(1, lengths / longest)
    return _shrunk_covariance(shortened, positive, _CURVATURE_DRAWS_PER_PARAMETER * len(curvature))


def _shrunk_covariance(rows: np.ndarray, guess: np.ndarray, guess_draws: float) -> np.ndarray:
    deviations = rows - rows.mean(0)
    scatter = deviations.T @ deviations
    return np.asarray((scatter + guess_draws * guess) / (len(rows) + guess_draws))


def _power(matrix: np.ndarray, exponent: float) -> np.ndarray:
    values, vectors = np.linalg.eigh(matrix)
    return np.asarray(vectors * np.maximum(values, _LEAST_EIGENVALUE) ** exponent @ vectors.T)
