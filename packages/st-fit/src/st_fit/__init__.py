"""Check that MindSpore's Model.fit keeps its promises."""

from typing import TYPE_CHECKING

from st_fit.report import BrokenPromiseError, FitReport, UncheckedWarning
from tierkit.mindspore_setup import prepare_process
from tierkit.system.importing import create_lazy_getattr

if TYPE_CHECKING:
    from st_fit.check import check_fit

__all__ = ["BrokenPromiseError", "FitReport", "UncheckedWarning", "check_fit"]

# Now, because a user's script may run its first convolution before it calls check_fit.
prepare_process()


__getattr__ = create_lazy_getattr(__name__, check=["check_fit"])
