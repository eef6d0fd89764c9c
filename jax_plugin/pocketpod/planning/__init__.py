"""Finds the best pod and settings: the candidates, their runs, and their ranking."""
