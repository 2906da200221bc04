"""The engine for fits: the loop driver, sums over rows, and linear algebra."""
