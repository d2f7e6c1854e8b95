"""Fits distributions to TD errors, and checks a critic's uncertainty head. See --help."""

from ggd_td.td_errors.analysis import main

if __name__ == "__main__":
    main()
