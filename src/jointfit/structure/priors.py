"""The user's priors, in place of the defaults."""

from collections.abc import Sequence

import numpy as np

from jointfit.catalog.priors import DISTRIBUTIONS, HORSESHOE, LKJ, Prior, prior
from jointfit.errors import InputError, unknown
from jointfit.spec.model import SHARED
from jointfit.spec.submodel import parse_prior, same_term
from jointfit.structure.form import correlated_pairs
from jointfit.structure.parameters import Parameter, ParameterList
from jointfit.structure.predictors import FrozenHazard, FrozenMarker, Submodel
from jointfit.terms.scaling import scale_of


def apply_priors(
    parameters: ParameterList,
    submodels: Sequence[Submodel],
    blocks: tuple[int, ...],
) -> None:
    """One for a single column wins over one for its whole term.

    A hazard comes twice. With no `blocks` yet, the priors of its random effects wait.
    """
    cors = [parameter for parameter in parameters if parameter.kind == "cor"]
    block_of = [np.repeat(range(len(blocks)), blocks)[i] for i, _ in correlated_pairs(blocks)]
    scalars = [parameter for parameter in parameters if parameter.kind not in ("sd", "cor")]
    chosen: dict[int, Prior] = {}
    for submodel in submodels:
        priors = dict(submodel.spec.priors)
        if isinstance(submodel, FrozenHazard) and submodel.spec.random:
            is_late = {
                key: not any(_names(key, p) for p in scalars if p.submodel == submodel.name)
                for key in priors
            }
            priors = {key: text for key, text in priors.items() if is_late[key] == bool(blocks)}
        own = [p for p in parameters if p.submodel == submodel.name and p.prior]
        exact = {key for key in priors for parameter in own if same_term(key, parameter.term)}
        for key in sorted(priors, key=lambda key: (key in exact, key != "associations")):
            new = parse_prior(priors[key])
            named = [p for p in own if _names(key, p)]
            if key == "cor" and not named and isinstance(submodel, FrozenMarker):
                named = [p for p in cors if p.submodel == SHARED]
            if not named:
                raise unknown(
                    f"term in the priors of '{submodel.name}'", key, [p.term for p in own]
                )
            for parameter in named:
                _require_suitable(parameter, new)
                parameter.prior, parameter.prior_is_default = new, False
                if (
                    new.name == LKJ
                    and chosen.setdefault(block_of[cors.index(parameter)], new) != new
                ):
                    raise InputError(
                        "Correlated random effects share one lkj() prior, but two are given."
                    )
        if shrunk := [p for p in own if p.prior and p.prior.name == HORSESHOE and not p.shrunk_by]:
            if isinstance(submodel, FrozenMarker):
                raise InputError("The horseshoe prior is not supported for a marker's terms.")
            _add_horseshoe(parameters, submodel, shrunk)
    for parameter, block in zip(cors, block_of, strict=True):
        parameter.prior = chosen.get(block, parameter.prior)


def _names(key: str, parameter: Parameter) -> bool:
    return any(same_term(key, name) for name in (parameter.term, *parameter.aliases))


def _add_horseshoe(
    parameters: ParameterList, hazard: FrozenHazard, shrunk: list[Parameter]
) -> None:
    """Give these terms a shared scale, and each one its own."""
    (scale, slab), *others = {p.prior.arguments for p in shrunk if p.prior}
    if others:
        raise InputError(
            f"The terms of '{hazard.name}' share one horseshoe() prior, but two are given."
        )

    def add(term: str, size: float) -> int:
        default = prior("half_cauchy", size)
        return parameters.add(
            hazard.name, f"horseshoe({term})", default, "shrinkage", True, shown=False
        )

    shared = add("scale", scale)
    for p in shrunk:
        inflation = scale_of(hazard.constants.scaling, p.term).inflation
        p.shrunk_by, p.slab = (shared, add(p.term, 1)), slab
        p.information = sum(hazard.constants.events) / inflation**2


def _require_suitable(parameter: Parameter, new: Prior) -> None:
    where = f"'{parameter.term}' in '{parameter.submodel}'"
    if (parameter.kind == "cor") != (new.name == LKJ):
        raise InputError(
            f"{new} does not suit {where}: correlations take lkj(eta), and nothing else does."
        )
    if new.name == HORSESHOE and parameter.kind not in ("association", "coefficient"):
        raise InputError(
            f"{new} does not suit {where}: it is for a hazard's covariates and associations."
        )
    if new.name in DISTRIBUTIONS and DISTRIBUTIONS[new.name].positive and not parameter.positive:
        raise InputError(f"{new} is for positive parameters, but {where} can be negative.")
