"""Rankers that teams bring along, each through the whole loop."""
