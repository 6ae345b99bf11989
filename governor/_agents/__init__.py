"""Profiles for coding agents: the built-in ones, and the keys that fit a profile to this host and this folder."""
