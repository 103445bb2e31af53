"""`fulmen bench delta`: linear attention by the gated delta rule."""
