"""Estimates memory, time and findings from a partitioned program, without running it."""
