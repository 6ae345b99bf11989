"""Governor as the sandbox of an agent framework. Each module needs its own extra. docs/frameworks.md has the use."""
