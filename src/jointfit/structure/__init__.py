"""A model with its constants fixed: predictors, random effects and parameters. No JAX.

Start reading at `model.py`. In this folder, a *centre* is a hospital or a site, except in the
stored names `Scale.centre`, `Parameter.centres` and `Coordinates.centring`, which are of the means
that are subtracted from columns.
"""
