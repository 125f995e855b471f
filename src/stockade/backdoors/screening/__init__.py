"""Finding the poisoned images in a set."""
