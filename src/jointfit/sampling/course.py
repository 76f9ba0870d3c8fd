"""Everything that a run needs in order to go on, and its checkpoint file."""

import hashlib
import json
import zipfile
from dataclasses import asdict, dataclass, field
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
from jointfit.sampling.kernels.kernel import Info, Metric, State, Tuning
from jointfit.sampling.kernels.subjects import SubjectMoves
from jointfit.sampling.settings import Settings
from jointfit.structure.coordinates import CentreSite

_FORMAT = 6
_COUNTERS = (
    "seed",
    "stages",
    "stage",
    "goal",
    "until",
    "caution",
    "adaptations",
    "seconds",
    "searched",
    "two_sided",
    "known_mode",
)


class Learned(NamedTuple):
    """What warm-up has given the kernel."""

    site: Site
    centres: CentreSite | None
    moves: SubjectMoves
    is_single: bool


@dataclass
class Course:
    seed: int
    rule: Rule
    tuning: Tuning
    chains: list[Chain]
    stages: list[int]  # the lengths of the current warm-up's stages
    stage: int = 0  # the next one
    goal: int = 0  # kept draws for each chain; 0 until sampling begins
    until: int = 0  # the end of the current round
    caution: int = 0
    adaptations: list[str] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)
    # Positions of the associations whose other side was visited, and of those with a mode there.
    searched: list[int] = field(default_factory=list)
    two_sided: list[int] = field(default_factory=list)
    known_mode: list[Any] = field(default_factory=list)  # the metric from which they were found


def identity(layout: Layout, settings: Settings) -> dict[str, str]:
    """Digests of all that decides the draws, except the seed and the user's functions."""

    def digest(*parts: Any) -> str:
        hashed = hashlib.sha256()
        for part in parts:
            is_raw = isinstance(part, np.ndarray) and part.dtype != object
            hashed.update(
                part.tobytes()
                if is_raw
                else json.dumps(part, default=lambda x: x.tolist()).encode()
            )
        return hashed.hexdigest()

    frozen, study, blocks = layout.frozen, layout.study, layout.blocks
    chosen = {
        key: value
        for key, value in asdict(settings).items()
        if key not in ("seed", "progress", "threads")
    }
    return {
        "another model": digest(frozen.spec.to_dict()),
        "other data": digest(
            *jax.tree.leaves(
                [study.ids, study.markers, study.covariates, study.records, study.past]
            )
        ),
        "other settings": digest(chosen),
        "other constants, devices or version of jointfit": digest(
            frozen.constants.to_dict(), blocks.real.shape, blocks.placement.batched, _FORMAT
        ),
    }


def save(course: Course, learned: Learned, expected: dict[str, str], path: Path) -> None:
    arrays = {
        "centre": course.tuning.metric.centre,
        "cholesky": course.tuning.metric.cholesky,
        "step": course.tuning.step,
    }
    arrays |= {
        f"site/{name}": part for name, part in learned.site._asdict().items() if part is not None
    }
    arrays |= {f"centres/{k}": part for k, part in enumerate(learned.centres or ())}
    pace, mixture = learned.moves
    arrays |= {} if pace is None else {"pace": pace}
    arrays |= {f"mixture/{k}": part for k, part in enumerate(mixture or ())}
    chains = []
    for c, chain in enumerate(course.chains):
        kept = chain.kept
        chains.append(
            [
                chain.rng.bit_generator.state,
                kept.most_whole,
                kept.stride,
                kept.count,
                list(kept.whole),
            ]
        )
        arrays |= {f"{c}/state/{name}": part for name, part in chain.state._asdict().items()}
        arrays |= {f"{c}/sums": kept.sums, f"{c}/squares": kept.squares}
        arrays |= {f"{c}/whole/{k}": b for k, b in kept.whole.items()}
        if kept.count:
            arrays |= {f"{c}/draws/{name}": part for name, part in kept.draws._asdict().items()}
    notes = {name: getattr(course, name) for name in _COUNTERS}
    notes |= {
        "identity": expected,
        "rule": asdict(course.rule),
        "is_single": learned.is_single,
        "reach": course.tuning.reach,
        "chains": chains,
    }
    with replacing(path, private=True) as partial, partial.open("wb") as file:
        np.savez(file, allow_pickle=False, notes=json.dumps(notes), **arrays)


def load(path: Path, expected: dict[str, str], seed: int | None) -> tuple[Course, Learned]:
    remedy = "Delete it to start again, or name another checkpoint."
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
            notes = json.loads(str(arrays["notes"]))
            different = [what for what in expected if notes["identity"].get(what) != expected[what]]
            if different or seed not in (None, notes["seed"]):
                raise InputError(
                    f"The checkpoint {path} was made with {(different or ['another seed'])[0]}. "
                    f"{remedy}"
                )
            tuning = Tuning(
                Metric(arrays["centre"], arrays["cholesky"]), arrays["step"], notes["reach"]
            )
            chains = [_chain(arrays, c, *own) for c, own in enumerate(notes["chains"])]
            mixture, centres = (
                [arrays[name] for name in arrays if name.startswith(part)]
                for part in ("mixture/", "centres/")
            )
            learned = Learned(
                Site(*(arrays.get(f"site/{name}") for name in Site._fields)),
                CentreSite(*centres) if centres else None,
                SubjectMoves(arrays.get("pace"), Mixture(*mixture) if mixture else None),
                notes["is_single"],
            )
            counters = {name: notes[name] for name in _COUNTERS}
            return Course(
                rule=Rule(**notes["rule"]), tuning=tuning, chains=chains, **counters
            ), learned
    except InputError:
        raise
    except (OSError, EOFError, LookupError, TypeError, ValueError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is not a jointfit checkpoint. {remedy}") from error


def _chain(
    arrays: Any, c: int, rng: Any, most_whole: int, stride: int, count: int, whole: list[int]
) -> Chain:
    chain = Chain(
        State(*(arrays[f"{c}/state/{name}"] for name in State._fields)), np.random.default_rng(0)
    )
    chain.rng.bit_generator.state, kept = rng, chain.kept
    kept.most_whole, kept.stride, kept.count = most_whole, stride, count
    kept.sums, kept.squares = arrays[f"{c}/sums"], arrays[f"{c}/squares"]
    kept.whole = {k: arrays[f"{c}/whole/{k}"] for k in whole}
    if count:
        kept.parts = [Info(*(arrays[f"{c}/draws/{name}"] for name in Info._fields))]
    return chain
