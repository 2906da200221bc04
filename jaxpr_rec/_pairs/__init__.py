"""The pair engine: reductions over all pairs of queries and samples that never hold the m × n matrix."""
