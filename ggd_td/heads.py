"""What a critic's heads imply about its TD errors. Heads are arrays of one shape, by name: beta, alpha or variance."""

from typing import Any

import numpy as np

from ggd_td.scripts import SCRIPT_DIRECTORY, import_script


def compute_expected_error(heads: dict[str, Any], exact_nll: bool) -> np.ndarray | None:
    """CriticLoss.expected_abs_error, for arrays that come without their loss. None if there is no head."""
    if not heads.keys() & {"beta", "variance"}:
        return None
    import torch  # here, so that errors without heads are analyzed without waiting for it

    loss_class = import_script(SCRIPT_DIRECTORY / "sac_ggd_biev.py").CriticLoss
    loss = loss_class(exact_nll=exact_nll) if "beta" in heads else loss_class(critic_loss="gaussian")
    return loss.expected_abs_error({name: torch.tensor(x, dtype=torch.float64) for name, x in heads.items()}).numpy()


def get_error_distribution(heads: dict[str, np.ndarray], exact_nll: bool) -> tuple[str, np.ndarray | float]:
    """The family that the heads' loss assumes, and its shape as a GGD."""
    if "beta" not in heads:
        return "Gaussian", 2.0
    return ("GGD", heads["beta"]) if exact_nll else ("Laplace", 1.0)  # appendix C's form is linear in |error|
