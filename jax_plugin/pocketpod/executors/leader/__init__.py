"""Runs a folded program for several hosts: one of them computes it, and keeps the whole arrays.

That host, the leader, is the program's host with the lowest index. The others follow. They send it
the shards that they have made themselves, hold its results by number, and fetch a shard only when
they read it. So a step of a training loop moves little but its batch.
"""
