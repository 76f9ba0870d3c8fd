"""What users call. Each method checks its arguments and hands them on."""
