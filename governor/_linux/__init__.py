"""The process table, and the system calls that Python lacks."""
