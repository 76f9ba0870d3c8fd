"""Renew all that the transport has learned, at a new origin: the subjects, and then the centres."""

from jointfit.sampling.centres import with_fitted_centres
from jointfit.sampling.kernels.kernel import Kernel
from jointfit.sampling.metric import Metric
from jointfit.sampling.ridges import along_ridges
from jointfit.sampling.sites import SubjectSites


def with_renewed_sites(kernel: Kernel, metric: Metric, steps: int, roughly: bool = False) -> Kernel:
    """The kernel with sites that suit the metric's origin, after at most about `steps` steps.

    `roughly` is for an origin that will soon be left. It skips what only the chains need: how the
    subjects follow θ, and how they are moved.
    """
    form = kernel.density.form
    if kernel.strategy.follows_ridges:
        kernel, _ = along_ridges(kernel, metric)
    elif form.effects:
        sites = SubjectSites(kernel, metric)
        sites.improve(steps)
        # A centre's site is measured with its subjects following it.
        if form.centres or not roughly:
            sites.follow_parameters()
        kernel = sites.kernel
        if not roughly:
            kernel = kernel.with_subjects(sites.subject_tuning())
    if form.centres:
        kernel = with_fitted_centres(kernel, metric, steps)
    return kernel
