"""TD-error analysis: distribution fits, calibration of the uncertainty head, and the check at terminations."""
