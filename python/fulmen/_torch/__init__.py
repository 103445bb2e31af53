"""The PyTorch front: public functions, the operators behind them, and their launches."""
