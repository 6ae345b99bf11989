"""What each release promised and stored, held against today's code. `record` makes a release's folder of samples."""
