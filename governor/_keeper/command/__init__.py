"""One command in a box: its plan, its state and budgets, and its judgment."""
