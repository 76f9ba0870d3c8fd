"""Whether a fit can be trusted, and how well it does."""
