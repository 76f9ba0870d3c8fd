"""Renewing all that the transport has learned, at a new centre."""

from jointfit.sampling.centres import with_fitting_centres
from jointfit.sampling.centring import Centring
from jointfit.sampling.kernels.kernel import Kernel, Metric
from jointfit.sampling.ridges import along_ridges


def recentred(kernel: Kernel, metric: Metric, steps: int, wholly: bool = True) -> Kernel:
    """With sites that suit the metric's centre, and if `wholly`, their cross terms and moves."""
    if kernel.layout.frozen.is_nonlinear:
        kernel = along_ridges(kernel, metric)[0]
    elif kernel.form.effects:
        centring = Centring(kernel, metric)
        centring.improve(steps)
        if wholly or kernel.form.centres:
            centring.follow_parameters()
        kernel = centring.kernel.with_moves(centring.moves()) if wholly else centring.kernel
    return with_fitting_centres(kernel, metric, steps) if kernel.form.centres else kernel
