"""Direct and indirect estimates of the variance of the return, and the experiments that compare them."""
