"""What is fixed before sampling: levels, knots, centres and scales. It is all plain data."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import asdict, dataclass, field
from typing import Any

from jointfit.terms.scaling import Scaling


@dataclass(frozen=True)
class SubmodelConstants:
    factors: dict[str, dict[str, Any]]  # the levels and the knots of each
    scaling: Scaling = field(default_factory=dict)  # by term
    random_scaling: Scaling = field(default_factory=dict)


@dataclass(frozen=True)
class MarkerConstants(SubmodelConstants):
    levels: list[str] = field(default_factory=list)  # of an ordinal response
    response: list[float] = field(default_factory=lambda: [0.0, 1.0])  # its centre and scale
    typical: dict[str, list[float]] = field(default_factory=dict)  # the same of each parameter


@dataclass(frozen=True)
class HazardConstants(SubmodelConstants):
    strata: list[str] = field(default_factory=list)
    baseline: dict[str, Any] = field(default_factory=dict)
    smooths: dict[str, dict[str, Any]] = field(default_factory=dict)
    follow_up: float = 1.0  # the mean time at risk
    events: list[int] = field(default_factory=list)  # in each stratum
    longest: float | None = None  # time at risk on a reset clock
    shears: dict[str, Any] = field(default_factory=dict)  # which only shape the coordinates
    # The keys of the factors that read time alone. The baseline is the reference level's course
    # over time, so in arm:log(t) each other level has a column for its difference from that one.
    in_baseline: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Constants:
    model: str  # everything in the model that these depend on
    origin: float
    end: float  # of the last follow-up
    changing: dict[str, list[str]]  # the covariates that change with time, by submodel
    profile: dict[str, Any]
    markers: dict[str, MarkerConstants]
    events: dict[str, HazardConstants]
    centres: list[str] = field(default_factory=list)
    highest_counts: dict[str, int] = field(default_factory=dict)  # by the column of previous()
    function_values: dict[str, list[float | None]] = field(default_factory=dict)  # of the user's

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, given: Mapping[str, Any]) -> "Constants":
        own = deepcopy(dict(given))
        for marker in own["markers"].values():  # format 1 kept these apart
            for term, scale in marker.pop("scale_scaling", {}).items():
                marker["scaling"][f"log_sigma[{term}]"] = scale
        return cls(
            *(own[key] for key in ("model", "origin", "end", "changing")),
            profile=own.get("profile", {}),
            markers={name: MarkerConstants(**part) for name, part in own["markers"].items()},
            events={name: HazardConstants(**part) for name, part in own["events"].items()},
            centres=own.get("centres", []),
            highest_counts=own.get("highest_counts", {}),
            function_values=own.get("function_values", {}),
        )  # type: ignore[misc]
