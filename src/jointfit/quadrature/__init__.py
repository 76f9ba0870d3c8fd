"""Rules over time and over random effects, and the loop that refines them."""
