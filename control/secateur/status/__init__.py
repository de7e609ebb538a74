"""What operators read: the status page, its text form, and the drawing of a backtest."""
