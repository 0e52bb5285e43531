"""The far side: a screen, a rewarder, and the loop that keeps an env running behind them."""
