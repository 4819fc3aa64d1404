"""Looking at a model of the user's: what its step needs, and whether its gradients stay the same."""
