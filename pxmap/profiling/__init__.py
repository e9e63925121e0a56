"""`explain` and `trace`: what a step communicates, and where its time goes."""
