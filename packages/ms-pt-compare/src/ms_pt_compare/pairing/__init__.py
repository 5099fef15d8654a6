"""Pairing of the target's calls and weights with the reference's, from their traces alone."""
