"""`fulmen bench engine` and `fulmen bench serve`: whole models, offline and over HTTP."""
