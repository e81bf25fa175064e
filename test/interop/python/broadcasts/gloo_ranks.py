"""The ranks of mock engines: processes that join a torch.distributed group on loopback, and say what they receive."""

import json
import multiprocessing
import os
import socket
import zlib
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer

import torch
import torch.distributed as dist

LOOPBACK = "127.0.0.1"
TIMEOUT = timedelta(minutes=2)
os.environ["GLOO_SOCKET_IFNAME"] = "lo"


def join_group(port, rank, size):
    """Leaves the last group. Rank 0 is given a socket, since torch would listen on every address."""
    if dist.is_initialized():
        dist.destroy_process_group()
    listener = socket.create_server((LOOPBACK, port)).detach() if rank == 0 else None
    store = dist.TCPStore(LOOPBACK, port, size, rank == 0, TIMEOUT, master_listen_fd=listener, use_libuv=False)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=TIMEOUT)
    return dist.group.WORLD


def _receive(names, dtypes, shapes):
    received = {}
    for name, dtype, shape in zip(names, dtypes, shapes, strict=True):
        tensor = torch.empty(shape, dtype=getattr(torch, dtype))
        dist.broadcast(tensor, 0)
        received[name] = {"shape": ",".join(map(str, shape)), "hash": zlib.crc32(tensor.view(torch.uint8).numpy())}
    return received


class _Rank(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        answer = join_group(**body).rank() if self.path == "/join" else _receive(**body)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())


def _serve(server, parent):
    server.timeout = 1
    while os.getppid() == parent:
        server.handle_request()


def start_ranks(count):
    """Returns their URLs. They are forked, so torch is imported once, and they end with this process."""
    urls = []
    for _ in range(count):
        with HTTPServer((LOOPBACK, 0), _Rank) as server:
            multiprocessing.get_context("fork").Process(target=_serve, args=(server, os.getpid()), daemon=True).start()
            urls.append(f"http://{LOOPBACK}:{server.server_port}")
    return urls
