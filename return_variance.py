"""Estimates the variance of the return, directly and indirectly. See --help."""

from ggd_td.variance.command import main

if __name__ == "__main__":
    main()
