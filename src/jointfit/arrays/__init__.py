"""The data as compiled code reads it, and where that code runs."""
