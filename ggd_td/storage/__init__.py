"""The run directory: its one reader, its one writer, and the migrations between formats."""

FORMAT = 3
