"""What is learned about each subject: the site by which the transport takes in their events and
their other markers, and how they are best moved.

It is fixed between stages of warm-up and frozen after it, so it changes no posterior.
"""

from collections.abc import Iterable

import jax
import numpy as np

from jointfit.catalog.backend import Array
from jointfit.latent.mixture import covering, defensive, explored, modes
from jointfit.latent.normal import Expansion, Normal, approximate, newtons_rule, times, transposed
from jointfit.latent.transport import Site
from jointfit.likelihood.triangles import inverse_cholesky
from jointfit.sampling.kernels.kernel import Kernel, Metric, side_by_side
from jointfit.sampling.kernels.subjects import SubjectMoves

_PROBE = 4.5  # how far out a subject's stiffness is measured, in SDs
_USUAL_STIFFNESS = 3.0  # beyond which a subject is slowed, so that no path throws them at a wall


def approximation_at(kernel: Kernel, metric: Metric) -> Normal:
    """The transport's own, at the metric's centre. b is linear in z, so unit steps reveal it."""
    x, q = np.zeros(len(metric.centre)), kernel.form.effects
    mean, *moved = (
        side_by_side(kernel.state_at(metric, x, kernel.in_blocks(z[:, None])).b)
        for z in np.vstack([np.zeros(q), np.eye(q)])
    )
    factor = np.stack(moved, 1) - mean[:, None]
    inverse = inverse_cholesky(times(factor, transposed(factor)))
    precision = times(transposed(inverse), inverse)
    return Normal(precision, times(precision, mean))


def z_of(kernel: Kernel, metric: Metric, x: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Invert the transport."""
    if not kernel.form.effects:
        return b
    normal = approximation_at(kernel, metric._replace(centre=metric.theta(x)))
    mean, factor = normal.moments()
    gap = side_by_side(b) - mean
    return kernel.in_blocks(times(transposed(factor), times(normal.precision, gap)))


class Centring:
    """A kernel's subjects, at a metric's centre."""

    def __init__(self, kernel: Kernel, metric: Metric) -> None:
        old, form = kernel.site, kernel.form
        self.kernel, self.metric, self.x = kernel, metric, np.zeros(len(metric.centre))
        self.cross, self.position, self.by_centre = old.cross, old.position, old.by_centre
        values = kernel.values(metric.centre)
        self.anchor = values[old.position]
        if form.centres:  # each subject's effects of the centre, as [effect, block, subject]
            self.centres = kernel.layout.features.centres[kernel.layout.blocks.subject]
            self.u = values[form.population :].reshape(-1, form.centres)[:, self.centres]
        linear = old.linear + np.einsum("bc,bcin->bin", self.anchor - old.anchor, old.cross)
        self.site = Normal(side_by_side(old.precision), side_by_side(linear + self._from_centres()))
        self.exact = approximation_at(kernel, metric).plus(self.site, -1)

    def _from_centres(self) -> np.ndarray | float:
        return 0.0 if self.by_centre is None else np.einsum("cbn,bcin->bin", self.u, self.by_centre)

    def packed(self, site: Normal) -> Site:
        precision, linear = map(self.kernel.in_blocks, site)
        linear = linear - self._from_centres()
        return Site(precision, linear, self.cross, self.anchor, self.position, self.by_centre)

    def expand(self, site: Normal) -> Expansion:
        return self.kernel.with_target(site=self.packed(site)).expansion(self.metric, self.x)

    def use(self, site: Normal) -> None:
        self.site, self.kernel = site, self.kernel.with_target(site=self.packed(site))

    def improve(self, steps: int) -> None:
        self.use(approximate(self.exact, self.site, self.expand, steps))

    def _slope(self, kernel: Kernel, x: np.ndarray, points: np.ndarray) -> np.ndarray:
        return np.asarray(np.mean([kernel.slope(self.metric, x, z) for z in points], 0))

    def _responses(
        self, kernel: Kernel, points: np.ndarray, steps: Iterable[tuple[np.ndarray, Array]]
    ) -> np.ndarray:
        """The change in the slope, averaged over some points of z, for each step in x and z."""
        here, nudge = self._slope(kernel, self.x, points), kernel.nudge
        with np.errstate(all="ignore"):
            moved = np.array([self._slope(kernel, nudge * x, points + nudge * z) for x, z in steps])
            return np.nan_to_num((moved - here) / nudge, posinf=0, neginf=0)

    def hessian(self, kernel: Kernel, points: np.ndarray) -> np.ndarray:
        axes = np.eye(kernel.form.effects)[..., None]
        return self._responses(kernel, points, ((self.x, axis) for axis in axes))

    def follow_parameters(self, points: np.ndarray | None = None) -> None:
        """Make the sites move with the parameters as the modes do, by Newton's rule. With `points`
        of z, it holds on average over them."""
        kernel, metric, form = self.kernel, self.metric, self.kernel.form
        position = self.position[0]
        if not len(position) and not form.centres:
            return
        points = np.zeros((1, form.effects, 1)) if points is None else points
        self.cross, self.by_centre = jax.tree.map(np.zeros_like, (self.cross, self.by_centre))
        kernel = kernel.with_target(site=self.packed(self.site))
        to_linear = newtons_rule(self.exact.plus(self.site), self.hessian(kernel, points))
        if form.centres:  # they are independent of each other, so all can be moved at once
            steps = np.eye(len(self.u)).repeat(form.centres, 1)
            steps = np.pad(steps, ((0, 0), (form.population, 0)))
            moved = kernel.values(metric.theta(steps)) - kernel.values(metric.centre)
            moved = moved[:, form.population :].reshape(len(steps), -1, form.centres)
            inverse = np.linalg.inv(moved.transpose(2, 0, 1))[self.centres.ravel()]
            in_w = self._responses(kernel, points, ((step, 0) for step in steps))
            self.by_centre = kernel.in_blocks(
                np.einsum("ijn,ncs,sjn->cin", to_linear, inverse, in_w)
            )
            kernel = kernel.with_target(site=self.packed(self.site))
        if len(position):
            # For each of these values, the shortest move in x that changes it alone by 1.
            near = kernel.values(metric.theta(1e-6 * metric.axes))
            jacobian = (near[:, position] - self.anchor[0]) / 1e-6
            sds = np.linalg.norm(jacobian, axis=0)
            moves = np.linalg.pinv(jacobian / sds, 1e-7) / sds[:, None] @ metric.axes
            lengths = np.linalg.norm(moves, axis=1)
            in_x = self._responses(kernel, points, ((x, 0) for x in moves / lengths[:, None]))
            self.cross = kernel.in_blocks(np.einsum("ijn,cjn,c->cin", to_linear, in_x, lengths))
        self.kernel = kernel.with_target(site=self.packed(self.site))

    def moves(self) -> SubjectMoves:
        kernel, (pace, mixture) = self.kernel, self.kernel.whole_moves
        if pace is not None:
            axes = defensive(self.exact, self.site).factors[0].swapaxes(0, 1)[:2]
            with np.errstate(all="ignore"):
                forces = [kernel.slope(self.metric, self.x, _PROBE * z) for z in (*axes, *-axes)]
                stiffness = np.linalg.norm(forces, axis=1).max(0) / _PROBE
                pace = np.nan_to_num(np.minimum(1, np.sqrt(_USUAL_STIFFNESS / stiffness)))
        if mixture is not None and not kernel.layout.frozen.may_have_modes:
            mixture = covering(self.exact, self.site)
        elif mixture is not None:
            found = modes(self.exact, self.site, self.expand)
            mixture, irregular = explored(found, self.exact, self.site, self.log_density)
            pace = None if pace is None else pace * ~irregular
        return jax.tree.map(
            kernel.in_blocks, SubjectMoves(pace if pace is None else pace[None], mixture)
        )  # type: ignore[no-any-return]

    def log_density(self, z: np.ndarray, members: np.ndarray) -> np.ndarray:
        whole, found = np.zeros(self.site.linear.shape), []
        for point in z:
            whole[:, members] = point
            own = self.kernel.state_at(self.metric, self.x, self.kernel.in_blocks(whole)).own
            found.append(np.ravel(own)[members])
        return np.array(found)
