"""A model with its constants fixed: predictors, random effects and parameters. No JAX."""
