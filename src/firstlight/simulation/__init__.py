"""A seeded platform whose truth is known."""
