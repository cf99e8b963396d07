"""The networks, and the devices that run them."""
