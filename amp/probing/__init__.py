"""`amp probe`: measuring a real device, holding it against a profile, and writing one that fits it."""
