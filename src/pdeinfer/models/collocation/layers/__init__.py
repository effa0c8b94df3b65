"""The network's layers and prior, which the network model and its wide limit in the kernel model share."""
