"""A whole joint model, and its form as plain data and as TOML."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from os import PathLike
from typing import Any, Self

from jointfit.catalog.associations import RANDOM
from jointfit.catalog.functions import ORDERINGS
from jointfit.errors import InputError, listing, require_choice
from jointfit.spec.event import Event, Surv
from jointfit.spec.expression import (
    RESERVED,
    Association,
    UserFunctions,
    associations_in,
    columns_in,
    steps_in,
)
from jointfit.spec.keywords import (
    checked_keywords,
    choose,
    chosen_keywords,
    freeze,
    given_keywords,
    is_number,
)
from jointfit.spec.marker import Marker
from jointfit.spec.syntax import Node
from jointfit.spec.tables import (
    check_wide,
    checked_confirmed,
    checked_dates,
    checked_missing,
    parse_filter,
)
from jointfit.spec.text import read_toml

SHARED = "shared"
MAX_MARKERS = 30


@checked_keywords
@dataclass(frozen=True, repr=False)
class ModelSpec:
    """The description of a joint model. `JointModel` documents the fields."""

    markers: Mapping[str, Marker] = field(default_factory=dict)
    events: Mapping[str, Event] = field(default_factory=dict)
    time: str = ""
    _: KW_ONLY
    functions: UserFunctions = field(default_factory=dict)
    correlated: bool = True
    origin: float | None = None
    subject_id: str | None = None
    long: tuple[str, str] | None = None
    late_visits: str = "error"
    incomplete: str = "error"
    dates: Mapping[str, Any] = field(default_factory=dict)
    missing: Mapping[str, Sequence[float | str]] = field(default_factory=dict)
    wide: Mapping[str, str] = field(default_factory=dict)
    rows: Mapping[str, str] = field(default_factory=dict)
    confirmed: Sequence[str] = ()

    def __post_init__(self) -> None:
        freeze(self, "markers", Marker, '{"bili": Marker("y ~ time + (time | id)")}')
        freeze(self, "events", Event, '{"death": Event("Surv(years, died) ~ value(bili)")}')
        freeze(self, "functions", object, '{"f": f}')
        self._check_settings()
        self._check_names()
        for marker in self.markers.values():
            marker.check_expressions(self.functions)
        for event in self.events.values():
            event.check_expressions(self.functions, self.markers)
        self._check_combinations()
        self._check_tables()

    def _check_settings(self) -> None:
        choose(self, "late_visits", ("error", "keep", "drop"))
        choose(self, "incomplete", ("error", "drop"))
        if not isinstance(self.time, str) or not isinstance(self.subject_id, str | None):
            raise InputError("'time' and 'subject_id' are column names, in quotes.")
        if not isinstance(self.correlated, bool):
            raise InputError("'correlated' must be true or false.")
        if self.origin is not None and not (is_number(self.origin) and self.origin >= 0):
            raise InputError("'origin' must be a time of 0 or more.")
        object.__setattr__(self, "confirmed", checked_confirmed(self.confirmed))
        if self.long is not None:
            names = self.long if isinstance(self.long, list | tuple) else ()
            if len(names) != 2 or not all(isinstance(name, str) for name in names):
                raise InputError("'long' names two columns: the test's name and its value.")
            object.__setattr__(self, "long", tuple(self.long))

    def _check_tables(self) -> None:
        freeze(self, "dates", object, '{"origin": "randomised", "unit": "years"}')
        freeze(self, "missing", (list, tuple), '{"bili": [-99, "n/a"]}')
        freeze(self, "wide", str, '{"y": "y_week*"}')
        freeze(self, "rows", str, """{"visits": "PARAMCD == 'BILI'"}""")
        for table in self.filters:
            require_choice("table in rows", table, ("visits", "subjects", *self.markers))
        read = (name for node in self.expressions for name in columns_in(node))
        columns = list(dict.fromkeys([self.time, *read]))
        object.__setattr__(self, "dates", checked_dates(self.dates, columns))
        check_wide(self.wide, columns)
        columns += [*(self.long or ()), *([self.dates["origin"]] if self.dated else [])]
        object.__setattr__(self, "missing", checked_missing(self.missing, columns))
        if self.wide and self.long:
            raise InputError("A visits table cannot be both 'wide' and 'long'. Set one of them.")

    def _check_names(self) -> None:
        if not self.markers and not self.events:
            raise InputError("A model needs 'markers', 'events' or both.")
        if self.markers and not self.time:
            raise InputError("The model needs 'time'.")
        object.__setattr__(self, "time", self.time or "time")
        if len(self.markers) > MAX_MARKERS:
            raise InputError(f"A model may have at most {MAX_MARKERS} markers.")
        names = [*self.markers, *self.events, SHARED]
        for name in names:
            if names.count(name) > 1 or not name.replace(".", "_").isidentifier():
                raise InputError(
                    f"'{name}' cannot name a marker or an event. Names are distinct, are not "
                    f"'{SHARED}', and have only letters, digits, '_' and '.'."
                )
        for name, function in self.functions.items():
            if name in RESERVED or not callable(function):
                raise InputError(
                    f"functions['{name}'] must be a function with a name that is not built in."
                )

    def _check_combinations(self) -> None:
        groups = {marker.group for marker in self.markers.values()}
        if len(groups) > 1:
            raise InputError(
                f"The markers are grouped by {listing(sorted(groups))}. Nested or crossed random "
                "effects are not supported: group every marker by the subject's id."
            )
        events = list(self.events.values())
        ids = (self.id.casefold(), self.roster_id.casefold())
        if others := [c for event in events for c in event.clusters if c.casefold() not in ids]:
            raise InputError(f"cluster({others[0]}) is not supported. Use strata({others[0]}).")
        if events and all(event.role == "censoring" for event in events):
            raise InputError("Every hazard has role='censoring'. A model needs an event too.")
        if len(events) > 1 and any(event.surv.upper is not None for event in events):
            raise InputError(
                "Interval or left censoring is not supported together with competing hazards."
            )
        if len({(event.surv.entry, event.surv.exit) for event in events}) > 1:
            raise InputError(
                "Competing hazards share their times, so each Surv() must name the same ones. "
                "Multi-state models and recurrent events are not supported."
            )
        if self.steps and any(event.surv.upper is not None for event in events):
            raise InputError(
                "A step in a trajectory is not supported together with interval censoring."
            )
        if len(self.steps) > 4 or any(len(steps_in(step)) > 1 for step in self.steps):
            raise InputError(
                "A model may have up to 4 steps in its trajectories, none inside another."
            )
        for event in events:
            if any(self.time in columns_in(node) for node in event.strata):
                raise InputError("Strata that change with time are not supported.")

    @property
    def id(self) -> str:
        """The id column of the visits."""
        named = [m.group for m in self.markers.values()] + [self.subject_id or ""]
        return next(
            filter(None, named + [c for e in self.events.values() for c in e.clusters]), "id"
        )

    @property
    def roster_id(self) -> str:
        """The id column of the subjects."""
        return self.subject_id or self.id

    @property
    def surv(self) -> Surv:
        """The times, which all hazards share. With no hazard, follow-up ends at the last visit."""
        last_visit = Surv(None, Node("name", self.time, text=self.time), None, None)
        return next((event.surv for event in self.events.values()), last_visit)

    @property
    def has_effects(self) -> bool:
        return bool(self.markers)

    def require(self, part: str, purpose: str) -> None:
        if not getattr(self, part):
            raise InputError(f"{purpose} is not supported for a model with no {part}.")

    @property
    def expressions(self) -> list[Node]:
        """All that the formulas evaluate."""
        markers = [node for m in self.markers.values() for node in (m.response, *m.visit_factors)]
        return markers + [
            node for e in self.events.values() for node in (*e.surv.parts, *e.factors)
        ]

    @property
    def submodels(self) -> dict[str, Marker | Event]:
        return {**self.markers, **self.events}

    @property
    def filters(self) -> dict[str, Node]:
        return {table: parse_filter(text) for table, text in self.rows.items()}

    @property
    def dated(self) -> bool:
        return "origin" in self.dates

    @property
    def time_columns(self) -> list[str]:
        nodes = (self.surv.entry, self.surv.exit, self.surv.upper)
        return list(dict.fromkeys([self.time, *(c for n in nodes if n for c in columns_in(n))]))

    @property
    def date_columns(self) -> Sequence[str]:
        return list(self.dates.get("columns", self.time_columns)) if self.dated else ()

    @property
    def steps(self) -> list[Node]:
        factors = [factor for event in self.events.values() for factor in event.factors]
        return list(dict.fromkeys(step for factor in factors for step in steps_in(factor)))

    @property
    def change_times(self) -> set[str]:
        """The columns that say when something changed, as in I(time > operation)."""
        switches = (
            columns_in(node)
            for root in self.expressions
            for node in root.walk()
            if node.calls(*ORDERINGS, "maximum", "minimum")
        )
        return {name for names in switches if self.time in names for name in names} - {self.time}

    def reads_curve(self, marker: str) -> bool:
        """Whether a hazard reads this marker's trajectory, and not just its random effects."""
        nodes = (n for e in self.events.values() for f in e.factors for n in associations_in(f))
        return any(not n.calls(RANDOM) and Association.of(n).marker == marker for n in nodes)

    def to_dict(self) -> dict[str, Any]:
        """The model as plain data. Functions are left out: formulas hold only their names."""
        description = given_keywords(self)
        del description["functions"]
        for key in ("markers", "events"):
            description[key] = {
                name: given_keywords(part) for name, part in description[key].items()
            }
        return description

    @classmethod
    def from_dict(
        cls, description: Mapping[str, Any], functions: UserFunctions | None = None
    ) -> Self:
        keywords = {key.casefold(): value for key, value in description.items()}
        if len(keywords) < len(description):
            raise InputError(f"The model has one key twice, among {listing(description, 20)}.")
        if "functions" in keywords:
            raise InputError(
                "A model file cannot define functions. Pass functions={...} in Python."
            )
        for key, kind in (("markers", Marker), ("events", Event)):
            tables = keywords.get(key, {})
            if not isinstance(tables, Mapping) or not all(
                isinstance(t, Mapping) for t in tables.values()
            ):
                raise InputError(f"Give each of the {key} its own table, headed [{key}.NAME].")
            if key in keywords:
                keywords[key] = {
                    name: _submodel(kind, name, table) for name, table in tables.items()
                }
        return cls(**keywords, functions=functions or {})

    @classmethod
    def from_toml(cls, path: str | PathLike[str], functions: UserFunctions | None = None) -> Self:
        """Read a model file. Nothing in it is run as code."""
        return cls.from_dict(read_toml(path), functions)

    def update(self, **changes: Any) -> Self:
        """A changed copy.

        Markers and events are merged by name. Give one a new `Marker` or `Event`, a formula, a
        table of the keys to change, or `None` to remove it.

        Example:
            `model.update(events={"death": {"baseline": "weibull"}}, late_visits="drop")`
        """
        for key, kind in (("markers", Marker), ("events", Event)):
            parts, given = dict(getattr(self, key)), changes.get(key, {})
            if not isinstance(given, Mapping):
                raise InputError(f"Give the {key} to change by name, as in {{'name': None}}.")
            for name, new in given.items():
                if new is None:
                    require_choice(f"name among the {key}", name, parts)
                    del parts[name]
                    continue
                keys = {"formula": new} if isinstance(new, str) else new
                old = given_keywords(parts[name]) if name in parts else {}
                parts[name] = kind(**old | dict(keys)) if isinstance(keys, Mapping) else new
            changes[key] = parts
        if not changes["markers"] and self.markers:
            changes.setdefault("subject_id", self.roster_id)
        return type(self)(**given_keywords(self) | changes)

    def __repr__(self) -> str:
        def rest(part: Any, shown: tuple[str, ...]) -> list[str]:
            return [
                f"{key}={value!r}"
                for key, value in chosen_keywords(part).items()
                if key not in shown
            ]

        lines = [f"{type(self).__name__}({', '.join(rest(self, ('markers', 'events')))})"]
        for name, part in self.submodels.items():
            kind = part.family if isinstance(part, Marker) else part.baseline
            details = ", ".join([kind, *rest(part, ("formula", "family", "baseline"))])
            lines.append(f"  {type(part).__name__.lower()} {name}: {part.formula}  [{details}]")
        return "\n".join(lines)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).from_dict, (self.to_dict(), dict(self.functions))


def _submodel(kind: type[Marker | Event], name: str, table: Mapping[str, Any]) -> Marker | Event:
    """In TOML, a setting of the model that is typed at the end lands in the last table."""
    settings = {f.name for f in fields(ModelSpec)}
    if misplaced := [key for key in table if key.casefold() in settings]:
        raise InputError(
            f"'{misplaced[0]}' is a setting of the model, not of '{name}'. In a model file, move "
            "it above the first [heading]."
        )
    return kind(**table)
