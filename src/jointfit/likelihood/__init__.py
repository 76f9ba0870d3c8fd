"""The trajectory, the hazard and the likelihood, given the random effects."""
