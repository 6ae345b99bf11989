"""The layers of copy-on-write folders, snapshots and images. docs/architecture.md has the format.

A **layer** is a tree in the overlay's format, and never changes once it is sealed. A **holder** is the folder of a
snapshot or of a live box. It has a manifest, and a hard link to the token of each layer that it uses. So the kernel
counts a layer's users, and a crash at any moment leaves nothing worse than a layer that nobody uses.

In a copy of the store, those links may have become separate files. So a layer whose token has no other link is garbage
only if no holder has a file of that name either.
"""
