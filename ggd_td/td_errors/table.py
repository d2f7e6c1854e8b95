"""The table that the TD-error analysis prints."""

from itertools import groupby
from operator import itemgetter
from typing import Any

from tabulate import tabulate


def format_table(fits: list[dict[str, Any]]) -> str:
    """The first and last snapshot of each source. Snapshots in normalized units get a section of their own."""
    sections = []
    for (source, is_normalized), group in groupby(fits, itemgetter("source", "normalized")):
        first, *later = group
        units = "  (in units of normalized rewards, not the environment's)" if is_normalized else ""
        intervals = f"  ({first['calibration']['distribution']} intervals)" if first["calibration"] else ""
        rows = [format_row(fit) for fit in [first, *later[-1:]]]
        table = tabulate(rows, "keys", "plain", stralign="right", disable_numparse=True)
        sections.append(f"{source}{units}{intervals}\n{table}")
    return "\n\n".join(sections)


def format_row(fit: dict[str, Any]) -> dict[str, str]:
    calibration = fit["calibration"] or {"coverage": {}, "standardized": None}
    return {
        "step": "-" if fit["step"] is None else f"{fit['step']:,}",
        "members": str(fit["members"]),
        "samples": str(fit["samples"]),
        "beta (95%)": "{:.2f} ({:.2f}-{:.2f})".format(fit["beta"], *fit["beta_interval"]),
        "alpha": f"{fit['alpha']:.3g}",
        "kurtosis": f"{fit['kurtosis']:.1f}",
        "best": fit["best"],
        "size_ratio": f"{calibration['size_ratio']:.2f}" if fit["calibration"] else "-",
        "50/90/99% coverage": "/".join(f"{100 * x:.1f}" for x in calibration["coverage"].values()) or "-",
        "standardized": f"beta {calibration['standardized']['beta']:.2f}" if calibration["standardized"] else "-",
    }
