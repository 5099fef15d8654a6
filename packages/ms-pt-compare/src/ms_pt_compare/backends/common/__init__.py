"""What both backends need, without a framework import."""
