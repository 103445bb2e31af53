"""`fulmen bench attention`: the forward and backward passes."""
