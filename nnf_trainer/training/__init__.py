"""What a Trainer adds to the engine: a model with its loss, and the optimizer's part of a step."""
