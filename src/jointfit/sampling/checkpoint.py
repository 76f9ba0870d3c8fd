"""The file from which a run resumes, to the very same draws.

It is a NumPy archive, with no pickles. Its arrays are named by paths, such as `site/linear` or
`0/state/x` for the first chain. All else is JSON, in `notes`.
"""

import hashlib
import json
import zipfile
from collections.abc import Mapping
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jointfit.arrays.layout import Layout
from jointfit.errors import InputError
from jointfit.files import replacing
from jointfit.latent.mixture import Mixture
from jointfit.latent.transport import Site
from jointfit.quadrature.time import Rule
from jointfit.sampling.chain import Chain
from jointfit.sampling.course import Course
from jointfit.sampling.density import State
from jointfit.sampling.kernels.kernel import Kernel, SubjectTuning, Tuning
from jointfit.sampling.kernels.records import Record
from jointfit.sampling.metric import Metric
from jointfit.sampling.settings import Settings
from jointfit.structure.coordinates import CentreSite

_FORMAT = 7
_PLAIN_FIELDS = [f.name for f in fields(Course) if f.name not in ("rule", "tuning", "chains")]
_REMEDY = "Delete it to start again, or name another checkpoint."
_DAMAGE = (OSError, EOFError, LookupError, TypeError, ValueError, zipfile.BadZipFile)


class Learned(NamedTuple):
    """What warm-up has given the kernel."""

    site: Site
    centres: CentreSite | None
    subjects: SubjectTuning
    is_single: bool
    holds_z: bool

    @classmethod
    def by(cls, kernel: Kernel) -> "Learned":
        density = kernel.density
        centres = density.coordinates.centres
        return cls(density.site, centres, kernel.subjects, density.is_single, kernel.holds_z)

    def given_to(self, kernel: Kernel) -> Kernel:
        if kernel.holds_z and not self.holds_z:
            kernel = kernel.moving_z()
        if not self.is_single:
            kernel = kernel.with_density(kernel.density.in_double_precision())
        kernel = kernel.with_arrays(site=self.site)
        return kernel.with_centres(self.centres).with_subjects(self.subjects)


def identity(layout: Layout, settings: Settings) -> dict[str, str]:
    """Digests of all that decides the draws, except the seed and the user's functions.

    Each key ends the sentence "The checkpoint was made with ...".
    """
    frozen = layout.frozen
    study = layout.study
    tables = [study.ids, study.markers, study.covariates, study.records, study.past]
    chosen = asdict(settings)
    for key in ("seed", "progress", "threads"):
        del chosen[key]
    blocks = layout.blocks
    return {
        "another model": _digest(frozen.spec.to_dict()),
        "other data": _digest(*jax.tree.leaves(tables)),
        "other settings": _digest(chosen),
        "other constants, devices or version of jointfit": _digest(
            frozen.constants.to_dict(), blocks.real.shape, blocks.placement.batched, _FORMAT
        ),
    }


def _digest(*parts: Any) -> str:
    hashed = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray) and part.dtype != object:
            hashed.update(part.tobytes())
        else:
            hashed.update(json.dumps(part, default=lambda x: x.tolist()).encode())
    return hashed.hexdigest()


def save(course: Course, learned: Learned, expected: dict[str, str], path: Path) -> None:
    arrays = {"step": course.tuning.step}
    arrays |= _named("metric", course.tuning.metric)
    arrays |= _named("site", learned.site)
    arrays |= _named("centres", learned.centres)
    arrays |= _named("mixture", learned.subjects.mixture)
    if learned.subjects.pace is not None:
        arrays["pace"] = learned.subjects.pace
    for number, chain in enumerate(course.chains):
        arrays |= _chain_arrays(number, chain)
    notes = {name: getattr(course, name) for name in _PLAIN_FIELDS}
    notes |= {
        "identity": expected,
        "rule": asdict(course.rule),
        "is_single": learned.is_single,
        "holds_z": learned.holds_z,
        "reach": course.tuning.reach,
        "chains": [_chain_notes(chain) for chain in course.chains],
        "arrays": sorted(arrays),
    }
    with replacing(path, private=True) as partial, partial.open("wb") as file:
        np.savez(file, allow_pickle=False, notes=json.dumps(notes), **arrays)


def load(path: Path, expected: dict[str, str], seed: int | None) -> tuple[Course, Learned]:
    """Refuses a file that is damaged, or whose identity or seed is not as expected."""
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
            notes = json.loads(str(archive["notes"]))
            differences = [key for key in expected if notes["identity"].get(key) != expected[key]]
            if seed not in (None, notes["seed"]):
                differences.append("another seed")
            if differences:
                raise InputError(f"The checkpoint {path} was made with {differences[0]}. {_REMEDY}")
            # By the notes' own list, so that a lost array is not taken for one that never was.
            arrays = {name: archive[name] for name in notes["arrays"]}
        return _course(arrays, notes), _learned(arrays, notes)
    except InputError:
        raise
    except _DAMAGE as error:
        raise InputError(f"{path} is not a jointfit checkpoint. {_REMEDY}") from error


def _named(prefix: str, parts: Any) -> dict[str, Any]:
    """The arrays of a named tuple, or of None, by their paths."""
    if parts is None:
        return {}
    return {f"{prefix}/{name}": part for name, part in parts._asdict().items() if part is not None}


def _read(arrays: Mapping[str, np.ndarray], prefix: str, kind: Any) -> Any:
    """The inverse of `_named`."""
    parts = [arrays.get(f"{prefix}/{name}") for name in kind._fields]
    return None if all(part is None for part in parts) else kind(*parts)


def _course(arrays: Mapping[str, np.ndarray], notes: Mapping[str, Any]) -> Course:
    return Course(
        rule=Rule(**notes["rule"]),
        tuning=Tuning(_read(arrays, "metric", Metric), arrays["step"], notes["reach"]),
        chains=[_chain(arrays, *numbered) for numbered in enumerate(notes["chains"])],
        **{name: notes[name] for name in _PLAIN_FIELDS},
    )


def _learned(arrays: Mapping[str, np.ndarray], notes: Mapping[str, Any]) -> Learned:
    return Learned(
        site=_read(arrays, "site", Site),
        centres=_read(arrays, "centres", CentreSite),
        subjects=SubjectTuning(arrays.get("pace"), _read(arrays, "mixture", Mixture)),
        is_single=notes["is_single"],
        holds_z=notes["holds_z"],
    )


def _chain_arrays(number: int, chain: Chain) -> dict[str, Any]:
    kept = chain.kept
    arrays = _named(f"{number}/state", chain.state)
    arrays |= {f"{number}/sums": kept.sums, f"{number}/squares": kept.squares}
    arrays |= {f"{number}/whole/{draw}": b for draw, b in kept.whole.items()}
    if kept.count:
        arrays |= _named(f"{number}/records", kept.records)
    return arrays


def _chain_notes(chain: Chain) -> dict[str, Any]:
    return {
        "rng": chain.rng.bit_generator.state,
        "most_whole": chain.kept.most_whole,
        "stride": chain.kept.stride,
        "count": chain.kept.count,
        "whole": list(chain.kept.whole),
    }


def _chain(arrays: Mapping[str, np.ndarray], number: int, notes: Mapping[str, Any]) -> Chain:
    rng = np.random.default_rng(0)
    rng.bit_generator.state = notes["rng"]
    chain = Chain(_read(arrays, f"{number}/state", State), rng)
    kept = chain.kept
    kept.most_whole = notes["most_whole"]
    kept.stride = notes["stride"]
    kept.count = notes["count"]
    kept.sums = arrays[f"{number}/sums"]
    kept.squares = arrays[f"{number}/squares"]
    kept.whole = {draw: arrays[f"{number}/whole/{draw}"] for draw in notes["whole"]}
    if kept.count:
        kept.parts = [_read(arrays, f"{number}/records", Record)]
    return chain
