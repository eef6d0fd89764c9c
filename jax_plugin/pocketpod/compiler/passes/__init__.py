"""Rewrites and checks of a module, one in each file. `pipeline` has their order."""
