"""What every method stands on: pytrees, precision, input checks, reports and window functions."""
