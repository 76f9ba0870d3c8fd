"""What a user may choose about sampling."""

from dataclasses import dataclass
from numbers import Integral

from jointfit.errors import InputError, require_choice
from jointfit.quadrature.time import KINDS, MAX_NODES
from jointfit.spec.keywords import checked_keywords

SAMPLERS = ("auto", "marginal", "hmc", "nuts", "metropolis")
# The least and the most of each whole number. R-hat needs two chains of a few draws, and anything
# beyond the upper limits is more likely a slip than a wish.
_LIMITS = {
    "seed": (0, 2**63 - 1),
    "chains": (2, 64),
    "draws": (10, 1_000_000),
    "max_draws": (10, 1_000_000),
    "threads": (1, 4096),
    "nodes": (2, MAX_NODES),
}
_OPTIONAL = ("seed", "draws", "nodes", "threads")


@checked_keywords
@dataclass(frozen=True, kw_only=True)
class Settings:
    """The keywords of `JointModel.fit`, which documents them."""

    seed: int | None = None
    chains: int = 4
    draws: int | None = None
    max_draws: int = 10_000
    sampler: str = "auto"
    quadrature: str = "gauss"
    nodes: int | None = None
    threads: int | None = None
    progress: bool = True

    def __post_init__(self) -> None:
        require_choice("sampler", self.sampler, SAMPLERS)
        require_choice("quadrature", self.quadrature, KINDS)
        for name, (least, most) in _LIMITS.items():
            value = getattr(self, name)
            if value is None and name in _OPTIONAL:
                continue
            if not isinstance(value, Integral) or not least <= int(value) <= most:
                raise InputError(
                    f"'{name}' must be a whole number from {least} to {most:,}; got {value!r}."
                )
            object.__setattr__(self, name, int(value))

    @property
    def kernel(self) -> str:
        """The sampler that moves the parameters and the random effects together, if one is used."""
        return "hmc" if self.sampler in ("auto", "marginal") else self.sampler
