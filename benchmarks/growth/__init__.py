"""How the costs of kvbus grow with tokens, rooms, peers and ranks."""
