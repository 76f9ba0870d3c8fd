"""How far a run has come. With the kernel, it is all that the run needs in order to go on."""

from dataclasses import dataclass, field
from typing import Any

from jointfit.quadrature.time import Rule
from jointfit.sampling.chain import Chain
from jointfit.sampling.kernels.kernel import Tuning


@dataclass
class Course:
    seed: int
    rule: Rule
    tuning: Tuning
    chains: list[Chain]
    stages: list[int]  # the draws in each stage of the current warm-up
    stage: int = 0  # the number of the next one
    goal: int = 0  # the draws that each chain is to keep, or 0 until sampling begins
    until: int = 0  # the draw at which the current round ends
    caution: int = 0  # how many adaptations divergences have caused
    adaptations: list[str] = field(default_factory=list)  # the reason for each
    seconds: dict[str, float] = field(default_factory=dict)
    # The positions of the associations whose other side was visited, and of those with a mode
    # there, and as lists the metric of the mode from which they were found.
    searched: list[int] = field(default_factory=list)
    two_sided: list[int] = field(default_factory=list)
    known_mode: list[Any] = field(default_factory=list)
