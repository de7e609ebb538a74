"""How often the gate is wrong, and what positions and sampled logs do to a model, in simulation."""
