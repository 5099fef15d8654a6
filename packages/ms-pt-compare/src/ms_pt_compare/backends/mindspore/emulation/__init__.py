"""Operators that have no CPU kernel, composed from differentiable MindSpore operators that have one."""
