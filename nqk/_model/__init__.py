"""What all containers share: tensors, plans, options, the model hub and atomic output."""
