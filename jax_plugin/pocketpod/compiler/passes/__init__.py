"""The steps that a module goes through, one in each file. `pipeline` has their order."""
