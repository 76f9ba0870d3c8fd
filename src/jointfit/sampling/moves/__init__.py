"""The moves of a chain. Each is a proposal, and `acceptance.sweep` decides on a list of them."""
