"""A vision tower or an encoder as graphs beside the step's, which the model's own code calls."""
