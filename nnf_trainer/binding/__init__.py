"""How a call's arguments, and the tensors, numbers and optimizers around it, become a program's inputs."""
