"""From cells to values: numbers, text, ids, codes, dates and wide columns."""
