"""The questions that a trial asks: its effect, when it ends, its power, and dropout."""
