"""The bundled studies. Each has its credit and licence in its own folder."""

from importlib.resources import files

import pandas as pd


def _table(study: str, name: str) -> pd.DataFrame:
    with (files("jointfit.data") / study / f"{name}.csv").open("rb") as file:
        return pd.read_csv(file)


def pbc() -> tuple[pd.DataFrame, pd.DataFrame]:
    """The visits and the subjects of the Mayo Clinic trial in primary biliary cholangitis.

    From Murtaugh et al. (1994), by way of `pbcseq` in R's `survival` package (LGPL 2 or later).
    """
    return _table("pbc", "visits"), _table("pbc", "subjects")


def oak() -> tuple[pd.DataFrame, pd.DataFrame]:
    """Tumour sizes, and progression and death, of 203 patients in the OAK lung cancer trial.

    From Rittmeyer et al. (2017), by way of Genentech's `jmpost` (Apache 2.0). Its publishers joined
    the two tables by approximate matching, so it is an example and not clinical evidence.
    """
    return _table("oak", "visits"), _table("oak", "subjects")


def cgd() -> pd.DataFrame:
    """Start-stop rows of recurrent infections, from a trial in chronic granulomatous disease.

    From Fleming and Harrington (1991), by way of R's `survival` package (LGPL 2 or later).
    """
    return _table("cgd", "subjects")


def centres() -> tuple[pd.DataFrame, pd.DataFrame]:
    """The visits and the subjects of a simulated trial in 40 centres."""
    return _table("centres", "visits"), _table("centres", "subjects")
