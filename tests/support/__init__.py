"""What the test suites share: the host, fixture programs, and ways to wait and to look for leftovers."""
