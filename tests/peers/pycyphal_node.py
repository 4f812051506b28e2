"""A pycyphal node at the transport level, for tests/cyphal_peers.rs.

Usage: pycyphal_node.py udp ADDRESS... | pycyphal_node.py canfd

It prints its interface and then each transfer that it receives, as `twinlane sub --json` does, and
echoes requests. For each line "TRANSFER_ID PRIORITY HEX" of its input, it publishes the payload and
then calls the listener with it. Progress goes to standard error.
"""

import asyncio
import json
import socket
import sys

import pycyphal
from pycyphal import transport as cyphal
from pycyphal.transport.can import CANTransport, media
from pycyphal.transport.redundant import RedundantTransport
from pycyphal.transport.udp import UDPTransport

LISTENER, PEER = 10, 20
TO_PEER, FROM_PEER, HEARTBEAT, SERVICE = 100, 200, 7509, 300
EXTENT = cyphal.PayloadMetadata(1 << 16)
PATIENCE = 30


class LoopbackCan(media.Media):
    """CAN FD frames in datagrams. It learns each node's port from the frames that the node sends."""

    interface_name = "loopback"
    mtu = 64
    number_of_acceptance_filters = 1

    def __init__(self):
        self.socket = socket.socket(type=socket.SOCK_DGRAM)
        self.socket.bind(("127.0.0.1", 0))
        self.nodes = {}

    def start(self, handler, no_automatic_retransmission, error_handler=None):
        def read():
            datagram, address = self.socket.recvfrom(128)
            identifier = int.from_bytes(datagram[:4], "little")
            self.nodes[identifier & 0x7F] = address
            frame = media.DataFrame(media.FrameFormat.EXTENDED, identifier, bytearray(datagram[4:]))
            handler([(cyphal.Timestamp.now(), media.Envelope(frame, loopback=False))])

        asyncio.get_running_loop().add_reader(self.socket, read)

    def configure_acceptance_filters(self, configuration):
        pass

    async def send(self, frames, monotonic_deadline):
        frames = [envelope.frame for envelope in frames]
        for frame in frames:
            # Not a broadcast: the port of a talker that has ended may be someone else's by now.
            is_service = frame.identifier >> 25 & 1
            node = frame.identifier >> 7 & 0x7F if is_service else LISTENER
            self.socket.sendto(frame.identifier.to_bytes(4, "little") + frame.data, self.nodes[node])
        return len(frames)

    def close(self):
        self.socket.close()


def open_transport(kind, *addresses):
    if kind == "canfd":
        bus = LoopbackCan()
        return CANTransport(bus, PEER), "%s:%d" % bus.socket.getsockname()
    group = RedundantTransport()
    for address in addresses:
        group.attach_inferior(UDPTransport(address, PEER))
    return group, ",".join(addresses)


async def main():
    assert pycyphal.__version__ == "1.27.1", pycyphal.__version__
    loop = asyncio.get_running_loop()
    node, interface = open_transport(*sys.argv[1:])
    role = cyphal.ServiceDataSpecifier.Role
    request = cyphal.ServiceDataSpecifier(SERVICE, role.REQUEST)
    response = cyphal.ServiceDataSpecifier(SERVICE, role.RESPONSE)

    async def send(port, destination, transfer_id, priority, fragments):
        session = node.get_output_session(cyphal.OutputSessionSpecifier(port, destination), EXTENT)
        transfer = cyphal.Transfer(cyphal.Timestamp.now(), priority, transfer_id, fragments)
        assert await session.send(transfer, loop.time() + PATIENCE)

    async def listen(kind, session):
        while True:
            transfer = await session.receive(loop.time() + PATIENCE)
            if transfer is None:
                continue
            source, transfer_id = transfer.source_node_id, transfer.transfer_id
            if kind == "heartbeat":
                print(f"heartbeat of {source};", file=sys.stderr)
                continue
            report = {
                "kind": kind,
                "source": source,
                "transfer_id": transfer_id,
                "priority": int(transfer.priority),
                "payload": b"".join(transfer.fragmented_payload).hex(),
            }
            print(json.dumps(report), flush=True)
            print(f"{kind} {transfer_id};", file=sys.stderr)
            if kind == "request":
                await send(response, source, transfer_id, transfer.priority, transfer.fragmented_payload)

    async def obey():
        lines = asyncio.StreamReader(limit=1 << 20)
        await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(lines), sys.stdin)
        async for line in lines:
            transfer_id, priority, digits = line.decode().split(" ")
            content = int(transfer_id), cyphal.Priority(int(priority)), [memoryview(bytes.fromhex(digits))]
            await send(cyphal.MessageDataSpecifier(FROM_PEER), None, *content)
            await send(request, LISTENER, *content)

    ports = {
        "heartbeat": cyphal.MessageDataSpecifier(HEARTBEAT),
        "message": cyphal.MessageDataSpecifier(TO_PEER),
        "request": request,
        "response": response,
    }
    listeners = [
        listen(kind, node.get_input_session(cyphal.InputSessionSpecifier(port, None), EXTENT))
        for kind, port in ports.items()
    ]
    print(interface, flush=True)
    await asyncio.gather(obey(), *listeners)


asyncio.run(main())
