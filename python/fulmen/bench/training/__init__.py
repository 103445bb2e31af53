"""`fulmen bench training`: forward and backward passes of layers and models."""
