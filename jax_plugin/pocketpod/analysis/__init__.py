"""Pure functions of a partitioned program."""
