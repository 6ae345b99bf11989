"""What a run sees of the host: files, processes and the network."""
