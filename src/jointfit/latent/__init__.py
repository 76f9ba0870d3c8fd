"""A subject's random effects given their data: approximated, transported and integrated."""
