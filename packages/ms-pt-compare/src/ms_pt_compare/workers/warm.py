"""Workers that outlive a comparison, so that the next one imports nothing and reuses the reference."""

import os
import socket
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from ms_pt_compare.execution.progress import ProgressCallback
from ms_pt_compare.schema.options import Request
from ms_pt_compare.workers.coordinator import WorkerGroup
from tierkit.errors import InputError
from tierkit.system.files import FileVersions, read_file_versions


class WarmWorkers(ExitStack):
    """Pass it to several calls of `compare` as `workers`, inside a `with` block. Both nets must be given by
    name. After a crash or a hang the next call starts new processes."""

    def __init__(self) -> None:
        super().__init__()
        self.file_versions: FileVersions = {}
        """Of each file that the last comparisons read, as it was then."""
        self._group: WorkerGroup | None = None
        self._request: Request | None = None
        self._reference_paths: set[str] = set()
        self._may_have_stale_error = False
        """After the target's error, the reference goes on with that request and may fail too."""

    def run_comparison(self, request: Request, input_paths: list[Any], callback: ProgressCallback) -> Any:
        """`input_paths` are the files that the request names, apart from the target's source."""
        previous_versions, previous = self.file_versions, self._request
        self._reference_paths.update(map(os.fspath, input_paths))
        self.file_versions = read_file_versions({*previous_versions, *self._reference_paths})
        self._request = request
        if self._group and previous and _get_process_settings(previous) == _get_process_settings(request):
            is_reference_current = _get_reference_settings(previous) == _get_reference_settings(
                request
            ) and all(
                self.file_versions[path] == previous_versions.get(path) for path in self._reference_paths
            )
            self._group.send_request(request, reloads_reference=not is_reference_current)
        else:
            self.close()
            self._group = WorkerGroup(request.options.timeout)
            self._group.start_processes(request, list(map(self.enter_context, socket.socketpair())), self)
        group, may_be_stale, self._may_have_stale_error = self._group, self._may_have_stale_error, False
        try:
            return group.wait_for_result("target", callback)
        except BaseException as error:
            self._may_have_stale_error = isinstance(error, InputError) and group.failed_role == "target"
            if not self._may_have_stale_error:
                self._group = None
                self.close()
            if not (may_be_stale and group.failed_role == "reference" and isinstance(error, Exception)):
                raise
        finally:
            self._reference_paths.update(group.imported_files.get("reference", {}))
            for versions in group.imported_files.values():
                self.file_versions |= {path: version and tuple(version) for path, version in versions.items()}
            group.imported_files.clear()
        return self.run_comparison(request, input_paths, callback)  # with new processes


def _get_process_settings(request: Request) -> object:
    options = request.options
    return (
        options.ms_python,
        options.pt_python,
        options.device_target,
        options.device,
        options.reference,
        options.timeout,
    )


def _get_reference_settings(request: Request) -> Request:
    options = replace(request.options, ms_args=None)
    return replace(request, options=options, ms_net=None, run_directory=None, staged_checkpoint_path=None)
