"""The guard behind `protect_git`, and the means to read a repository that an agent may have written.

When a box opens, the guard copies each bound repository into a vault that is outside the agent's view. As a command
ends, it compares the two, puts back what was lost, and moves aside what would make the host's git run a program.
git itself is run only on the vault, and never on the repository, so no hook or setting of the agent's takes effect.
"""
