"""Typed reads and writes of cgroup-v2 files, on a folder's descriptor. What is absent is None, never 0."""
