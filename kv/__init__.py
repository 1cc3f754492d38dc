"""The state that layers keep between steps: which blocks a sequence owns, and the tensors behind them."""
