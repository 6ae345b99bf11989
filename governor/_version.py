"""The version of Governor. The package takes its own from here."""

VERSION = "0.3.0"
