"""`inspect`, `bench` and `doctor`: reports on a bundle and on the machine."""
