"""Messages between a `Pool` and a worker, in steps that never block."""

import select
import socket
import struct
from collections import deque
from collections.abc import Iterable
from contextlib import suppress

_LENGTH = struct.Struct("=Q")
_CHUNK = 1 << 18


class Line:
    """One end of a socket pair. The other may stop at any byte, and never close."""

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(False)
        self.socket = end
        self.unsent: deque[memoryview] = deque()
        self.hung_up = False
        self._received = bytearray()

    def post(self, message: bytes) -> None:
        self.unsent += [memoryview(_LENGTH.pack(len(message))), memoryview(message)]
        self.step()

    def take(self) -> bytearray | None:
        """The next message, if all of it is here."""
        if len(self._received) < _LENGTH.size:
            return None
        end = _LENGTH.size + _LENGTH.unpack_from(self._received)[0]
        if len(self._received) < end:
            return None
        message, self._received = self._received, self._received[end:]
        del message[end:], message[: _LENGTH.size]
        return message

    def step(self) -> None:
        """Sends and receives all that can be without waiting."""
        try:
            while self.unsent:
                self.unsent[0] = self.unsent[0][self.socket.send(self.unsent[0]) :]
                if not self.unsent[0]:
                    self.unsent.popleft()
        except BlockingIOError:
            pass
        except ConnectionError:
            self.unsent.clear()
        with suppress(BlockingIOError):
            with suppress(ConnectionError):
                while chunk := self.socket.recv(_CHUNK):
                    self._received += chunk
            self.hung_up = True


def wait(lines: Iterable[Line], seconds: float) -> None:
    """Sleeps until one of `lines` can take a step, or for `seconds`."""
    poll = select.poll()
    for line in lines:
        poll.register(line.socket, select.POLLIN | (select.POLLOUT if line.unsent else 0))
    poll.poll(1000 * seconds)
