"""Only the way in that release 0.1.0 starts its helper by. See `template`."""
