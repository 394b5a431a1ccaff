"""`Array`: an ndarray whose arithmetic follows the policy, through NumPy's two protocols."""
