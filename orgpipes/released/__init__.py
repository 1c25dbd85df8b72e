"""Code that only an old name needs. Nothing else in the project may import it."""
