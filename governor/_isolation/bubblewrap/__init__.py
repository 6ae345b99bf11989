"""Isolation of files, processes and the network, through the system's bwrap."""
