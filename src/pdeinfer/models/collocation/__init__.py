"""What the network and kernel models share: fields as sums of basis functions, and equations solved among them."""
