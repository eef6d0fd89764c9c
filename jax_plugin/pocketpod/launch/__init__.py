"""Starts programs on a pod."""
