"""The ways to run a program: spmd, fold and dry. See `interface` and `select`."""
