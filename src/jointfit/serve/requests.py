"""A request's schema, which follows from the form, and its limits."""

from datetime import timedelta
from typing import Annotated, Any, Literal

import numpy as np
import pydantic
from pydantic import BaseModel, ConfigDict, StrictBool, create_model

from jointfit.data.clock import ANY_DAY
from jointfit.serve.form import Field, Form
from jointfit.spec.inverse import measured
from jointfit.spec.tables import DAYS_IN

MOST_BYTES = 1_000_000
MOST_PATIENTS, MOST_VISITS, MOST_TIMES = 200, 100, 12
MOST_IN_DETAIL = 5  # patients, for anything but risks

Number = Annotated[float, pydantic.Field(strict=True, allow_inf_nan=False, ge=-1e100, le=1e100)]
Cell = Number | Annotated[str, pydantic.Field(max_length=200)] | None
Share = Annotated[float, pydantic.Field(ge=1e-6, le=1 - 1e-6)]
Part = Literal["risks", "states", "counts", "curve", "forecast", "changes", "times"]


class _Closed(BaseModel):
    model_config = ConfigDict(extra="forbid")


def _described(field: Field) -> Any:
    words = [field.label]
    words += [f"One of: {', '.join(field.levels)}"] * bool(field.levels)
    words += ["Plausible from {:g} to {:g}".format(*field.plausible)] if field.plausible else []
    words += ["A date, such as 2020-01-31"] * (field.kind == "date")
    words += [f"Empty means {field.if_empty}"] * bool(field.if_empty)
    default: Any = None if field.if_empty else ...
    return Cell, pydantic.Field(
        default, alias=field.name, title=field.name, description=". ".join(words)
    )


def _cells(name: str, fields: list[Field]) -> Any:
    """A column's name may be anything, so it is an alias."""
    own: dict[str, Any] = {f"cell_{k}": _described(field) for k, field in enumerate(fields)}
    return create_model(name, __base__=_Closed, **own)


def _listed(kind: Any, most: int, description: str) -> Any:
    return list[kind], pydantic.Field([], max_length=most, description=description)


def request_schema(form: Form, example: dict[str, Any]) -> type[BaseModel]:
    covariates = _cells("Covariates", form.covariates)
    names: Any = Literal[tuple(form.events or [""])]
    event = create_model("PastEvent", __base__=_Closed, event=(names, ...), time=(Cell, ...))
    patient: Any = create_model(
        "Patient",
        __base__=_Closed,
        id=(Annotated[str, pydantic.Field(max_length=200)] | pydantic.StrictInt | None, None),
        covariates=(covariates, pydantic.Field({}, validate_default=True)),
        visits=_listed(
            _cells("Visit", form.visits), MOST_VISITS * bool(form.visits), "Measurements"
        ),
        events=_listed(event, MOST_VISITS * bool(form.events), "Events so far, short of the end"),
        landmark=(
            Cell,
            pydantic.Field(
                None,
                description="The time of the prediction. The default is the last visit or event.",
            ),
        ),
    )
    several = Annotated[list[patient], pydantic.Field(min_length=1, max_length=MOST_PATIENTS)]
    as_list = pydantic.BeforeValidator(
        lambda given: [given] if isinstance(given, dict) else given,
        json_schema_input_type=several | patient,
    )
    schema: type[BaseModel] = create_model(
        "Question",
        __config__=ConfigDict(extra="forbid", json_schema_extra={"examples": [example]}),
        patients=(
            Annotated[several, as_list],
            pydantic.Field(description="One patient, or a list"),
        ),
        horizon=_listed(Cell, MOST_TIMES, "Times on the study's clock"),
        ahead=_listed(Cell, MOST_TIMES, "Instead, distances from the landmark"),
        parts=(
            list[Part],
            pydantic.Field(["risks"], max_length=7, description="The tables wanted"),
        ),
        risk=(Share, pydantic.Field(0.5, description="The level whose time is in 'times'")),
        level=(Share, pydantic.Field(0.95, description="The probability of the intervals")),
        confirmed=(StrictBool, pydantic.Field(False, description="Accept implausible values")),
    )
    return schema


def example_of(form: Form, visits: int = 1) -> dict[str, Any]:
    """A made-up patient, in the middle of what is plausible."""
    frozen = form.frozen

    def cell(field: Field, time: float = frozen.origin) -> Any:
        if field.kind == "date":
            return _date_after(form, time * (field is form.time))
        if field.marker and not field.levels:
            return _typical_value(form, field)
        if field is form.time or field.if_empty == "followed from the start":
            return time
        middle = round(sum(field.plausible or [0, 2]) / 2, 2)
        if frozen.spec.surv.entry and field.column == frozen.spec.surv.entry.value:
            middle = frozen.origin
        return field.levels[0] if field.levels else middle

    times = (frozen.origin + k / visits * (frozen.end - frozen.origin) / 4 for k in range(visits))
    patient = {
        "covariates": {field.name: cell(field) for field in form.covariates},
        "visits": [
            {field.name: cell(field, t) for field in form.visits} for t in times if form.visits
        ],
    }
    return {"patients": patient, "ahead": form.aheads}


def _date_after(form: Form, time: float) -> str:
    days = int(time * DAYS_IN[form.frozen.spec.dates["unit"]])
    return str((ANY_DAY + timedelta(days)).date())


def _typical_value(form: Form, field: Field) -> float:
    marker = form.frozen.marker(field.marker)
    middle = marker.family.link.inverse(np.array([marker.constants.response[0]]))
    value = float(measured(form.frozen.spec, marker.spec.response, middle)[1][0])
    return round(value) if marker.family.discrete else float(f"{value:.3g}")
