"""Isolation that needs no namespace: Landlock for files, and a seccomp filter for what the kernel's Landlock lacks."""
