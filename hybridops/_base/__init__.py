"""Settings, logging, tensors, activations, problems and plans. It imports nothing else of ours."""
