"""The state folder: live runs, history and pools, shared by every process of one user."""
