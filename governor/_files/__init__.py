"""The one way to walk, copy and remove files that an agent has written, without following its links."""
