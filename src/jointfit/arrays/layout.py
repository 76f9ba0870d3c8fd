"""A model and a study, cut into blocks."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from jointfit.arrays.blocks import Blocks
from jointfit.arrays.devices import Placement
from jointfit.arrays.features import Features, SubjectFeatures, TimeFeatures
from jointfit.data.study import Study
from jointfit.quadrature.time import Rule
from jointfit.spec.expression import Association
from jointfit.structure.model import FrozenModel

LARGE_FROM = 3000  # subjects


@dataclass(frozen=True, eq=False)
class Layout:
    frozen: FrozenModel
    study: Study
    blocks: Blocks
    order: np.ndarray  # each subject's position in the study that was given

    @classmethod
    def of(
        cls, frozen: FrozenModel, study: Study, size: int | None = None, dense: bool = False
    ) -> "Layout":
        return cls(frozen, study, Blocks(len(study), size, dense), np.arange(len(study)))

    @classmethod
    def for_fitting(
        cls, frozen: FrozenModel, study: Study, placement: Placement | None = None, planned: int = 0
    ) -> "Layout":
        """A large study is sorted by exit, so that each block can share its nodes. Studies that
        were `planned` for the same number of subjects get one shape, and so one program."""
        order = np.arange(len(study))
        if len(study) >= LARGE_FROM:
            order = np.argsort(study.records.exit, kind="stable")
        size = Blocks(planned, placement=placement).size if planned else None
        return cls(
            frozen, study.of(order), Blocks(len(study), size, bool(planned), placement), order
        )

    @property
    def is_large(self) -> bool:
        return len(self.study) >= LARGE_FROM

    @property
    def is_delayed(self) -> bool:
        """Whether late entry selects among the random effects."""
        late = (self.study.records.entry > self.frozen.origin).any()
        return bool(late and self.frozen.spec.selecting)

    @cached_property
    def features(self) -> Features:
        return Features(self.frozen, self.study)

    @cached_property
    def subjects(self) -> SubjectFeatures:
        return self.blocks.stack(lambda k: self.features.of(self.blocks.subject[k]))

    def at(
        self, t: np.ndarray, hazards: Iterable[str], readings: Iterable[Association] = ()
    ) -> TimeFeatures:
        """The features at times [node, subject or 1]."""

        def build(k: int) -> TimeFeatures:
            subject = self.blocks.subject[k]
            return self.features.at(
                subject, t if t.shape[1] == 1 else t[:, subject], hazards, readings
            )

        return self.blocks.stack(build)

    def initial_rule(self, kind: str = "gauss", nodes: int | None = None) -> Rule:
        breaks, frozen = self.features.breaks, self.frozen
        pieces = len(breaks.shared) + len(breaks.time) / len(self.study) >= 2
        power_law = any(hazard.baseline.power_law for hazard in frozen.hazards)
        rule = Rule.initial(kind, nodes, pieces, bool(frozen.form.steps), power_law)
        is_sorted = self.is_large and (np.diff(self.study.records.exit) >= 0).all()
        if not is_sorted or kind != "gauss" or nodes or len(breaks.time) or frozen.form.steps:
            return rule
        return replace(rule, shared=True, graded=power_law)
