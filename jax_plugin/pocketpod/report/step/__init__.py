"""Finds the step that a script repeats, and ends the run there, for `pocketpod plan`."""
