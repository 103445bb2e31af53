"""`fulmen bench decode`: attention over a paged cache."""
