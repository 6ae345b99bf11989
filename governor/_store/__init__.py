"""Copy-on-write folders and snapshots: the store of layers, and what is done with the changes that they hold."""
