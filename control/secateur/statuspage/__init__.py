"""The read-only status page, and the drawing of a backtest."""
