"""JSON between two stages, on process groups of their own: one peer's death or timeout then spoils no other's.

Whoever can reach a stage's listener first gets its link. So every message is encrypted and signed with a key.
"""

import base64
import datetime
import hashlib
import json
from typing import Any

import torch
import torch.distributed as dist
from cryptography.fernet import Fernet, InvalidToken
from torch import Tensor

FOREVER = datetime.timedelta(days=3650)  # an idle link is no fault, and a timeout would close it
FRAME = 512  # bytes. Most messages fit, with their length, and so take one trip
MOST_BYTES = 1 << 28  # in a message: a prompt of ten million tokens


class Wire:
    """Every call may block for good. One thread may send while another receives."""

    def __init__(self, store: Any, rank: int, key: str) -> None:
        self.peer, self.cipher = 1 - rank, Fernet(base64.urlsafe_b64encode(hashlib.sha256(key.encode()).digest()))
        self.group: Any = dist.ProcessGroupGloo(dist.PrefixStore("gloo", store), rank, 2, FOREVER)

    def greet(self) -> None:
        """Raises unless the other end has the key."""
        for sender in (0, 1):
            if sender != self.peer:
                self.send(sender)
            elif self.receive() != sender:
                raise PermissionError("its greeting is not its own")

    def send(self, message: Any) -> None:
        body = self.cipher.encrypt(json.dumps(message, separators=(",", ":")).encode())
        data = (len(body).to_bytes(8, "little") + body).ljust(FRAME, b"\0")
        both = torch.frombuffer(bytearray(data), dtype=torch.uint8)
        self._put(both[:FRAME])
        if len(both) > FRAME:
            self._put(both[FRAME:])

    def receive(self) -> Any:
        data = self._get(FRAME)
        end = 8 + int.from_bytes(data[:8], "little")
        if FRAME < end <= MOST_BYTES:
            data += self._get(end - FRAME)
        try:
            return json.loads(self.cipher.decrypt(bytes(data[8:end])))
        except InvalidToken:
            raise PermissionError("it does not have this pipeline's key") from None

    def _put(self, data: Tensor) -> None:
        self.group.send([data], self.peer, 0).wait()

    def _get(self, size: int) -> bytearray:
        data = bytearray(size)
        self.group.recv([torch.frombuffer(data, dtype=torch.uint8)], self.peer, 0).wait()
        return data


class DeviceWire(Wire):
    """Carries the bytes by NCCL, once gloo has brought both ends to the call.

    A waiting NCCL call is a spinning kernel, on which the model's own next allocation may wait. So none is left open
    between messages, and one that outlasts `patience` is aborted, with its link.
    """

    def __init__(self, store: Any, rank: int, key: str, device: str, patience: float) -> None:
        super().__init__(store, rank, key)
        self.device, self.patience = torch.device(device), datetime.timedelta(seconds=patience)
        # A communicator runs its calls in order, so each direction has its own.
        self.lanes = [self._lane(dist.PrefixStore(f"from {sender}", store), rank) for sender in (0, 1)]
        self.streams = [torch.cuda.Stream(self.device) if self.device.type == "cuda" else None for _ in self.lanes]
        for sender in (0, 1):  # the first call connects, so both ends make them in one order
            self._carry(sender, torch.zeros(1, dtype=torch.uint8))

    def _lane(self, store: Any, rank: int) -> Any:
        return dist.ProcessGroupNCCL(store, rank, 2, dist.ProcessGroupNCCL.Options())

    def _put(self, data: Tensor) -> None:
        super()._put(torch.zeros(1, dtype=torch.uint8))
        self._carry(1 - self.peer, data)

    def _get(self, size: int) -> bytearray:
        super()._get(1)
        return bytearray(self._carry(self.peer, torch.empty(size, dtype=torch.uint8)).tolist())

    def _carry(self, sender: int, data: Tensor) -> Tensor:
        lane = self.lanes[sender]
        with torch.cuda.stream(self.streams[sender]):  # not behind the model's kernels
            there = data.to(self.device)
            try:
                (lane.recv if sender == self.peer else lane.send)([there], self.peer, 0).wait(self.patience)
            except RuntimeError:
                lane.abort()
                raise
            return there.cpu()
