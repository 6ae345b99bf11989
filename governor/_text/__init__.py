"""Text for people, models and terminals, in which nothing that an agent wrote can act as a control."""
