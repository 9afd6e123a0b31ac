"""Guards what has been released: the public surface, and pairing with released ranks."""
