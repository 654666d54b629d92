"""A client's side of version 1, written from docs/protocol.md and with nothing of the library's."""

import contextlib
import hashlib
import socket
import struct
from urllib.parse import urlsplit

import msgspec

from tests.support import PATIENCE, SECRET

KEY = hashlib.blake2b(SECRET.encode(), digest_size=32, person=b"prefetch").digest()


def dial(address):
    return socket.create_connection(("127.0.0.1", urlsplit(address).port), PATIENCE)


def read(sock, size):
    data = b""
    while len(data) < size:
        if not (more := sock.recv(size - len(data))):
            raise ConnectionResetError("the engine hung up")
        data += more
    return data


def read_to_the_end(sock):
    received = b""
    with contextlib.suppress(ConnectionError):
        while chunk := sock.recv(1 << 16):
            received += chunk
    return received


def proof(role, greeting, answer, key):
    return hashlib.blake2b(role + greeting + answer[:42], key=key, digest_size=32).digest()


def answer_to(greeting, version=1, key=KEY):
    start = b"prefetch" + struct.pack("<H", version) + bytes(range(32))
    return start + proof(b"client", greeting, start, key)


def shake_hands(sock, key=KEY):
    sock.sendall(answer := answer_to(greeting := read(sock, 43), key=key))
    assert read(sock, 33) == b"\0" + proof(b"engine", greeting, answer, key)


def enter(address):
    """A connection that has been welcomed, and its welcome."""
    shake_hands(sock := dial(address))
    (welcome,) = next_messages(sock)
    return sock, welcome


def frame(*messages):
    body = msgspec.msgpack.encode(messages)
    return struct.pack("<Q", len(body)) + body


def next_messages(sock):
    """Past any pings."""
    while True:
        if messages := msgspec.msgpack.decode(read(sock, *struct.unpack("<Q", read(sock, 8)))):
            return messages


def next_reply(sock, number=None):
    while True:
        for message in next_messages(sock):
            if message[0] == "Reply" and number in (None, message[1]):
                return message + ["Reply", 0, None, 0, None, [], None][len(message) :]


def request(number, value, tree=("leaf",), more=(), target=None):
    layout = msgspec.msgpack.encode([tree, [["float32", [2]]], target])
    return ["Request", number, [layout, 1, [struct.pack("<2f", value, value)]], *more]
