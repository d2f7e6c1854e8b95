"""Learning curves, their statistics, and the tables and figure that compare variants."""
