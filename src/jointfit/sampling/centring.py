"""The former home of `sites.z_of`, from which the checks still import it."""

from jointfit.sampling.sites import z_of

__all__ = ["z_of"]
