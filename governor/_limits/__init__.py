"""Where an agent lives: a systemd scope, a raw cgroup, or under a watchdog."""
