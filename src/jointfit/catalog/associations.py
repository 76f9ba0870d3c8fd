"""The ways in which a hazard can read a marker's trajectory m(t)."""

from typing import NamedTuple


class Functional(NamedTuple):
    """A linear map of the trajectory, optionally followed by the family's mean function."""

    derivative: int = 0  # -1 is the integral
    averaged: bool = False
    on_response_scale: bool = False

    @property
    def options(self) -> tuple[str, ...]:
        return ("lag", "window", "half_life") if self.derivative < 0 else ("lag",)


PARAMETER = "parameter"  # the value of a named predictor, in place of m(t)
FUNCTIONALS = {
    "value": Functional(),
    "expected": Functional(on_response_scale=True),
    "slope": Functional(derivative=1),
    "acceleration": Functional(derivative=2),
    "area": Functional(derivative=-1),
    "average": Functional(derivative=-1, averaged=True),
    PARAMETER: Functional(),
}
RANDOM = "random"
ASSOCIATIONS = (*FUNCTIONALS, RANDOM)
