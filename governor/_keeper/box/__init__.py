"""A box, which is a one-off run or a sandbox: opening it, serving its requests, and removing it."""
