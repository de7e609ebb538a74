"""The transitions of a rollout, and the policy that chooses them."""
