"""Where amp enters a Paddle script."""
