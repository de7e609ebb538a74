"""The loop without real traffic: the backtest, replay and the demo."""
