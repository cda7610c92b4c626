"""The torch modules that get traced, and how each family maps onto them."""
