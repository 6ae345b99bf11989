"""All that passes between a caller and its helpers."""
