"""How a parent is compressed."""
