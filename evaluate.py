"""Evaluates a saved agent. It can also record a video, plot the uncertainty and export the policy. See --help."""

from ggd_td.agents.evaluation import main

if __name__ == "__main__":
    main()
