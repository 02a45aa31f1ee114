"""What makes a product part of PyTorch: the operator, its gradients, autocast and the layer."""
