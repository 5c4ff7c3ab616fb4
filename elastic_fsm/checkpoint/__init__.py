"""The path of the training state: from the devices to host memory, to storage, and back onto any mesh."""
