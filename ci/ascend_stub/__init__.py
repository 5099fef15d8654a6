"""A CANN installation whose kernels compute nothing, on which MindSpore's real Ascend plugin runs."""
