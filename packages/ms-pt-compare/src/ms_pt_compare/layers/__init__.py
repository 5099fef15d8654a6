"""What is known about each kind of layer, in terms that both frameworks share."""
