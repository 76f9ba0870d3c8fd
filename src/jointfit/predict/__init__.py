"""What a fit says of patients and populations."""
