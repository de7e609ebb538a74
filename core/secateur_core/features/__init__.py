"""From raw values to scores: the schema, the encoder and the scorer."""
