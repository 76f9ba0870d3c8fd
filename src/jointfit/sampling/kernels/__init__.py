"""The samplers: each draws the noise for a list of moves, and runs them in compiled code."""
