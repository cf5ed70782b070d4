"""From a module or a checkpoint to a graph. ``model.capture_model`` is the way in."""
