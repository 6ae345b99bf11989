"""The checked values of a policy: limits, sizes, paths, hosts, images and secrets."""
