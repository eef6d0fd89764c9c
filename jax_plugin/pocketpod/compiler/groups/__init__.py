"""Reads a module's sharding groups in the form that xla_plugin/sharding/ takes."""
