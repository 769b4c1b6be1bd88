"""Servers for the network tests: a package index and a repository over HTTP, and echoes over TCP and UDP."""

import functools
import http.server
import os
import socket
import socketserver
import sys
import threading


class Echo(socketserver.BaseRequestHandler):
    def handle(self):
        try:
            while data := self.request.recv(65536):
                self.request.sendall(data)
        except ConnectionResetError:
            pass


class Datagrams(socketserver.BaseRequestHandler):
    def handle(self):
        self.request[1].sendto(self.request[0], self.client_address)


class Files(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass


socket.getfqdn = lambda name: name
socketserver.TCPServer.request_queue_size = 128
socketserver.UDPServer.max_packet_size = 65536
servers = [
    http.server.ThreadingHTTPServer(("", 8080), functools.partial(Files, directory=sys.argv[1])),
    socketserver.ThreadingTCPServer(("", 7007), Echo),
    socketserver.ThreadingTCPServer(("", 7008), Echo),
    socketserver.UDPServer(("", 7007), Datagrams),
]
for server in servers:
    threading.Thread(target=server.serve_forever).start()
os.mkdir(f"{sys.argv[1]}/ready-{os.getpid()}")
