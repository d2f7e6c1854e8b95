"""A trained agent: evaluation, video, uncertainty and export."""
