"""mindone's architectures, with tiny configurations, for `ms_pt_compare_sweep.py`."""
