"""Build the sampler that the user named."""

from jointfit.arrays.layout import Layout
from jointfit.sampling.density import Density
from jointfit.sampling.kernels.hmc import HMC
from jointfit.sampling.kernels.kernel import Kernel
from jointfit.sampling.kernels.metropolis import Metropolis
from jointfit.sampling.strategy import choose_strategy
from jointfit.sampling.target import Target


def new_kernel(layout: Layout, target: Target, sampler: str, may_be_single: bool = True) -> Kernel:
    """`may_be_single` allows gradients in single precision, which only HMC can use."""
    density = Density.of(layout, target, is_single=may_be_single and sampler == "hmc")
    strategy = choose_strategy(layout, sampler)
    if sampler == "nuts":
        from jointfit.sampling.kernels.nuts import NUTS  # BlackJAX is slow to import.

        return NUTS(density, strategy)
    return HMC(density, strategy) if sampler == "hmc" else Metropolis(density, strategy)
