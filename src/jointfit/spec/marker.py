"""A repeatedly measured outcome."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property

from jointfit.catalog.families import FAMILIES
from jointfit.errors import InputError
from jointfit.spec.expression import check_expression, columns_in
from jointfit.spec.formula import Bar, Formula, Term, parse_formula
from jointfit.spec.keywords import checked_keywords, choose, is_number
from jointfit.spec.predictor import MAIN, PredictorSpec
from jointfit.spec.submodel import check_by_term, check_factors
from jointfit.spec.syntax import Node, parse


@checked_keywords
@dataclass(frozen=True)
class Marker:
    """A mixed model for one marker, such as `Marker("log(y) ~ time + (time | id)")`.

    The trajectory is m(t) = x(t)'β + z(t)'b, and a measurement is y ~ family(m(t)).

    Attributes:
        formula: An lme4-style formula, with random effects of the subject and perhaps a centre.
        family: The distribution of a measurement.
        sigma: A formula for the log of the residual scale, such as `"~ arm"`.
        trials: For the binomial family, the number of trials: a number or a column.
        lower: For the Gaussian family, a detection limit on the response's scale: a number or
            an expression of columns. A value at or below it is only known to be so.
        upper: The same, from above.
        priors: Priors by term, in the user's units, such as `{"time": "normal(0, 1)"}`.
        scaling: The centre and scale by term, from which default priors are made.
    """

    formula: str
    family: str = "gaussian"
    _: KW_ONLY
    sigma: str | None = None
    trials: str | float | None = None
    lower: str | float | None = None
    upper: str | float | None = None
    priors: Mapping[str, str] = field(default_factory=dict)
    scaling: Mapping[str, Sequence[float]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if str(self.family).casefold() == "normal":
            object.__setattr__(self, "family", "gaussian")
        choose(self, "family", FAMILIES)
        check_by_term(self)
        family = FAMILIES[self.family]
        if not columns_in(self.response):
            raise InputError(f'The response of "{self.formula}" must read a column.')
        if not self._parsed.random:
            raise InputError(
                f'"{self.formula}" has no random effects. Add them, as in "+ (1 | id)" or "+ '
                '(time | id)".'
            )
        if self.counts and ("trials" not in family.known or self.trials is not None):
            raise InputError(
                f'The response of "{self.formula}" needs family = "binomial", and no \'trials\'.'
            )
        for key in self.known:
            if key not in family.known:
                raise InputError(f"'{key}' is not supported with the {self.family} family.")
        if "trials" in family.known and "trials" not in self.known:
            raise InputError(
                "The binomial family needs 'trials': a number or a column. For a marker that is 0 "
                "or 1, the family is 'bernoulli'."
            )
        if family.ordered and () not in self.fixed:
            raise InputError(
                "An ordinal marker's cutpoints are its intercepts: remove the '0' or '- 1'."
            )
        if self.sigma is not None and "sigma" not in [extra.term for extra in family.extras]:
            raise InputError(f"A formula for sigma is not supported with the {self.family} family.")
        _ = self.predictors

    @cached_property
    def _parsed(self) -> Formula:
        return parse_formula(self.formula)

    @property
    def response(self) -> Node:
        if self._parsed.response is None:
            raise InputError(f"\"{self.formula}\" needs a response to the left of '~'.")
        return self.counts[0] if self.counts else self._parsed.response

    @property
    def counts(self) -> tuple[Node, ...]:
        """The successes and the failures of R's cbind(), if the response is written so."""
        node = self._parsed.response
        return node.args if node and node.calls("cbind") and len(node.args) == 2 else ()

    @property
    def right(self) -> Node:
        return self._parsed.right

    @property
    def fixed(self) -> tuple[Term, ...]:
        return tuple(term for term in self._parsed.terms if not _is_offset(term))

    @property
    def random(self) -> tuple[Bar, ...]:
        return self._parsed.random

    @property
    def offsets(self) -> tuple[Node, ...]:
        return tuple(term[0].args[0] for term in self._parsed.terms if _is_offset(term))

    @cached_property
    def predictors(self) -> dict[str, PredictorSpec]:
        """The location, and each of the family's own parameters that has a formula."""
        found = {MAIN: PredictorSpec(self.fixed, self.random)}
        if self.sigma is not None:
            formula = parse_formula(self.sigma)
            if formula.response is not None or formula.random or () not in formula.terms:
                raise InputError(
                    'Write sigma as fixed effects with an intercept, such as "~ arm"; got '
                    f'"{self.sigma}".'
                )
            found["log_sigma"] = PredictorSpec(formula.terms)
        return found

    @cached_property
    def known(self) -> dict[str, Node]:
        """What comes with each measurement, as expressions."""
        given = {"trials": self.trials, "lower": self.lower, "upper": self.upper}
        if self.counts:
            k, rest = self.counts
            is_remainder = rest.calls("-") and rest.args[1] == k
            given["trials"] = rest.args[0].text if is_remainder else f"({k.text}) + ({rest.text})"
        return {
            key: parse(repr(float(value)) if is_number(value) else value)  # type: ignore[arg-type]
            for key, value in given.items()
            if value is not None
        }

    @property
    def trajectory_factors(self) -> list[Node]:
        """What is needed between visits too."""
        names = self.predictors if FAMILIES[self.family].own_mean else [MAIN]
        return list(dict.fromkeys(f for name in names for f in self.predictors[name].factors))

    @property
    def term_factors(self) -> list[Node]:
        return list(dict.fromkeys(f for own in self.predictors.values() for f in own.factors))

    @property
    def visit_factors(self) -> list[Node]:
        """Everything but the response that is evaluated at a visit."""
        return [*self.term_factors, *self.offsets, *self.known.values()]

    def check_expressions(self, functions: Collection[str]) -> None:
        for node in (self.response, *self.offsets, *self.known.values()):
            check_expression(node, functions)
        check_factors(self.term_factors, functions)


def _is_offset(term: Term) -> bool:
    return len(term) == 1 and term[0].calls("offset") and len(term[0].args) == 1
