"""Messages between processes: a JSON header, then an array's bytes if the message has one.

Nothing is pickled, so the two ends may run different releases of Python and NumPy. A full socket blocks
its writer, which keeps the reference at most one layer ahead of the target.
"""

import contextlib
import json
import socket
import struct
import traceback
from collections.abc import Iterator
from typing import Any

from tierkit.errors import InputError, NotCheckedError

PROTOCOL_VERSION = 4
"""The version of the messages. Both ends must have the same one."""
_HEADER_LENGTH = struct.Struct("<Q")
_BUFFER_BYTES = 1 << 22
_ERROR_TYPES = {error_type.__name__: error_type for error_type in (InputError, NotCheckedError)}


class ChannelClosedError(Exception):
    """The other end has closed the socket."""


class Channel:
    def __init__(self, connection: socket.socket):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
        self.connection = connection

    def send_message(self, key: str, value: Any = None) -> None:
        """Send JSON data, or an array."""
        is_array = hasattr(value, "__array_interface__")
        header = {"dtype": value.dtype.str, "shape": value.shape} if is_array else {"value": value}
        text = json.dumps({"key": key, **header}).encode()
        try:
            self.connection.sendall(_HEADER_LENGTH.pack(len(text)) + text)
            if is_array and value.size:
                self.connection.sendall(value.ravel().data.cast("B"))
        except OSError:
            raise ChannelClosedError from None

    def receive_message(self) -> tuple[str, Any]:
        """The next key and value. An error that `send_errors` sent is raised."""
        (length,) = _HEADER_LENGTH.unpack(self._fill_buffer(bytearray(_HEADER_LENGTH.size)))
        header = json.loads(self._fill_buffer(bytearray(length)))
        if header["key"] in _ERROR_TYPES:
            raise _ERROR_TYPES[header["key"]](header["value"])
        if "value" in header:
            return header["key"], header["value"]
        import numpy as np

        array = np.empty(header["shape"], header["dtype"])
        self._fill_buffer(array.reshape(-1).view(np.uint8))
        return header["key"], array

    @contextlib.contextmanager
    def send_errors(self) -> Iterator[None]:
        """Send an exception of the block to the other end instead of raising it."""
        try:
            yield
        except (InputError, NotCheckedError) as error:
            self.send_message(
                "InputError" if isinstance(error, InputError) else "NotCheckedError", str(error)
            )
        except ChannelClosedError:
            raise
        except Exception:
            self.send_message("NotCheckedError", f"ms-pt-compare itself failed:\n{traceback.format_exc()}")

    def _fill_buffer(self, buffer: Any) -> Any:
        view = memoryview(buffer)
        while view.nbytes:
            try:
                byte_count = self.connection.recv_into(view, 0, socket.MSG_WAITALL)
            except ConnectionError:
                byte_count = 0
            if not byte_count:
                raise ChannelClosedError
            view = view[byte_count:]
        return buffer
