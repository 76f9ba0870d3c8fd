"""The web calculator and its JSON API."""
