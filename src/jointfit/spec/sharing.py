"""One coefficient for several hazards: an unknown that multiplies whole terms, as in I(c * x).

Such a term gets no coefficient of its own, since the data could tell only the product of the two.
One event lists the unknown in its `parameters`, and the others may use its bare name.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from jointfit.catalog.associations import PARAMETER
from jointfit.errors import InputError
from jointfit.spec.event import Event
from jointfit.spec.expression import Association, associations_in
from jointfit.spec.submodel import same_term
from jointfit.spec.syntax import Node


def multiplicands(node: Node) -> Iterator[Node]:
    """The parts of a product, without their signs and divisors."""
    if node.calls("I", "negative", "*", "/"):
        for arg in node.args[:1] if node.calls("/") else node.args:
            yield from multiplicands(arg)
    else:
        yield node


def _unknowns_in(node: Node, events: Mapping[str, Event]) -> list[Association]:
    readings = (Association.of(part) for part in associations_in(node) if part.calls(PARAMETER))
    return [reading for reading in readings if reading.marker in events]


def multiplier_of(term: Node, events: Mapping[str, Event]) -> Association | None:
    """The unknown that multiplies this term, if the term holds no other."""
    unknowns = _unknowns_in(term, events)
    bare = [Association.of(part) for part in multiplicands(term) if part.calls(PARAMETER)]
    return unknowns[0] if len(unknowns) == 1 and unknowns[0] in bare else None


def _coefficients(events: Mapping[str, Event]) -> set[Association]:
    """The unknowns that do nothing but multiply terms. A term that is given a prior of its own
    keeps its coefficient, and so do the other terms of its unknown."""
    multipliers, others = set(), set()
    for event in events.values():
        for factor in event.factors:
            is_whole = (factor,) in event.terms or factor in event.shared_terms
            in_product = any(factor in term for term in event.terms if len(term) > 1)
            has_prior = any(same_term(term, factor.text) for term in event.priors)
            multiplier = multiplier_of(factor, events)
            if multiplier and is_whole and not (in_product or has_prior):
                multipliers.add(multiplier)
            else:
                others.update(_unknowns_in(factor, events))
    return multipliers - others


def _declared_once(events: dict[str, Event]) -> dict[str, Event]:
    """A coefficient that several events list under one name belongs to the first of them."""
    coefficients = _coefficients({name: event.named(name) for name, event in events.items()})
    owners: dict[str, str] = {}

    def priors_of(event: Event, unknown: str) -> dict[str, str]:
        return {term: text for term, text in event.priors.items() if term.startswith(f"{unknown}[")}

    events = dict(events)
    for name in events:
        for unknown, formula in events[name].parameters.items():
            if Association(PARAMETER, name, effect=unknown) not in coefficients:
                continue
            if (owner := owners.setdefault(unknown, name)) == name:
                continue
            event, first = events[name], events[owner]
            priors, first_priors = priors_of(event, unknown), priors_of(first, unknown)
            if not same_term(formula, first.parameters[unknown]) or not all(
                same_term(text, first_priors.get(term, "")) for term, text in priors.items()
            ):
                raise InputError(
                    f"'{owner}' and '{name}' share the coefficient '{unknown}', but give it "
                    f"different formulas or priors. Give them in '{owner}' alone."
                )
            events[name] = replace(
                event,
                parameters={key: text for key, text in event.parameters.items() if key != unknown},
                priors={term: text for term, text in event.priors.items() if term not in priors},
            )
    return events


def with_unknowns(events: Mapping[str, Event]) -> dict[str, Event]:
    """The events, each reading its own unknowns and the coefficients that it shares."""
    events = _declared_once(dict(events))
    apart = {name: event.named(name) for name, event in events.items()}
    owners = {unknown.effect: unknown.marker for unknown in _coefficients(apart)}
    events = {name: event.named(name, owners) for name, event in events.items()}
    coefficients = _coefficients(events)
    return {
        name: event.named(
            name,
            owners,
            tuple(f for f in event.factors if multiplier_of(f, events) in coefficients),
        )
        for name, event in events.items()
    }
