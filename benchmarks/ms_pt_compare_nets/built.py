"""Print the seconds spent on nets that are already built, by `compare` or by the floor's remaining steps.

Usage: built.py compare|floor PT_CALL MS_CALL SHAPE.
"""

import sys
import time

import floor

pt_net, ms_net, x = floor.build_nets(*sys.argv[2:])
start = time.perf_counter()
if sys.argv[1] == "compare":
    from ms_pt_compare import assert_match

    assert_match(ms_net, pt_net, inputs=[x])
else:
    floor.load_weights(floor.get_weights(pt_net), ms_net)
    floor.forward(pt_net, ms_net, x)
print("seconds", time.perf_counter() - start)
