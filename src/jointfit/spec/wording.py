"""Formulas that can be read, but not as their writer meant.

These are refused when data are read, so that a stored fit with such a formula still opens.
"""

from jointfit.catalog.functions import EQUALITIES, ORDERINGS
from jointfit.errors import InputError
from jointfit.spec.expression import columns_in, require_plain_comparisons
from jointfit.spec.model import ModelSpec
from jointfit.spec.syntax import Node

_ALGEBRA = ("+", "-", "*", ":", "/", "^", "negative")


def require_clear_formulas(spec: ModelSpec) -> None:
    for part in spec.submodels.values():
        for right in (predictor.right for predictor in part.predictors.values()):
            if right.calls("|", "||") and not right.enclosed and part in spec.markers.values():
                raise InputError(
                    f'In "~ {right.text}", put the random effects in parentheses, as in '
                    f'"~ {spec.time} + ({spec.time} | {spec.id})".'
                )
            _require_clear_terms(right)
    for marker in (marker for marker in spec.markers.values() if marker.nonlinear):
        require_plain_comparisons(marker.right)
    for node in spec.expressions:
        require_plain_comparisons(node)
    require_no_outcome_on_the_right(spec)


def _require_clear_terms(node: Node, in_product: bool = False) -> None:
    if node.calls(*ORDERINGS, *EQUALITIES, "&", "!") and not node.enclosed:
        if any(part.calls(*_ALGEBRA[:5]) and not part.enclosed for part in _operands(node)):
            raise InputError(
                f"'{node.text}' would be one indicator of all of it. Put the comparison in "
                "parentheses, as in treated + (age > 60), or for arithmetic, the whole in I()."
            )
    elif node.calls("|", "||"):
        _require_clear_terms(node.args[0])
    elif node.calls(*_ALGEBRA):
        if in_product and node.calls("+", "-") and any(a.kind == "number" for a in node.args):
            raise InputError(
                f"In a product, ({node.text}) is not arithmetic. Write I({node.text}); or to "
                "remove the intercept, put '- 1' outside the parentheses."
            )
        for arg in node.args:
            _require_clear_terms(arg, in_product or node.calls("*", ":", "/"))


def _operands(node: Node) -> list[Node]:
    if node.calls(*ORDERINGS, *EQUALITIES, "&", "!") and not node.enclosed:
        return [part for arg in node.args for part in _operands(arg)]
    return [node]


def require_no_outcome_on_the_right(spec: ModelSpec) -> None:
    """When and how follow-up ended is the future. The entry time is known, and may be a term."""
    outcomes = {
        name
        for event in spec.events.values()
        for node in event.surv[1:]
        if node
        for name in columns_in(node)
    } - {spec.time, *(columns_in(spec.surv.entry) if spec.surv.entry else ())}
    factors = [
        f for marker in spec.markers.values() for f in (*marker.term_factors, *marker.leaves)
    ]
    for factor in factors + [f for event in spec.events.values() for f in event.factors]:
        if read := [name for name in columns_in(factor) if name in outcomes]:
            raise InputError(
                f"'{factor.text}' reads '{read[0]}', which is part of the outcome in Surv(), so "
                f"the model would know the future. {_in_place_of_outcome(spec, read[0])}"
            )


def _in_place_of_outcome(spec: ModelSpec, column: str) -> str:
    for (name, event), is_terminal in zip(
        spec.events.items(), spec.states.is_terminal, strict=True
    ):
        if not is_terminal and column in columns_in(event.surv.exit):
            return f"For the time of an earlier '{name}', write time_of({name}) in a hazard."
    return (
        f"For a term that changes with time, write the clock, '{spec.time}', as in "
        f"treated:log({spec.time} + 1)."
    )
