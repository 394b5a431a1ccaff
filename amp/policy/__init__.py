"""What runs in which precision: the op vocabulary, device profiles and `Policy`. No arrays, no kernels."""

from amp.policy.decision import Decision
from amp.policy.devices import get_device, get_profile, set_device
from amp.policy.policy import Policy
from amp.policy.profile_files import Profile, builtin_profiles

__all__ = ["Decision", "Policy", "Profile", "builtin_profiles", "get_device", "get_profile", "set_device"]
