"""Servers for the network tests: a package index and a repository, an API over HTTPS, and echoes."""

import functools
import http.server
import os
import socket
import socketserver
import ssl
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


class Api(Files):
    """Notes each request's credentials in a file, and quotes them back."""

    def do_GET(self):
        quoted = self.headers.get("Authorization", "").encode()
        with open(f"{sys.argv[1]}/api.log", "ab") as log:
            log.write(f"{self.headers['Host']}{self.path} ".encode() + quoted + b"\n")
        self.send_response(200)
        self.send_header("Content-Length", str(len(quoted)))
        if self.path == "/compressed":
            self.send_header("Content-Encoding", "gzip")
        self.end_headers()
        self.wfile.write(quoted)


socket.getfqdn = lambda name: name
socketserver.TCPServer.request_queue_size = 128
socketserver.UDPServer.max_packet_size = 65536
tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
tls.load_cert_chain(f"{sys.argv[1]}/cert.pem", f"{sys.argv[1]}/key.pem")
api = http.server.ThreadingHTTPServer(("", 443), Api)
api.socket = tls.wrap_socket(api.socket, server_side=True, do_handshake_on_connect=False)
servers = [
    api,
    http.server.ThreadingHTTPServer(("", 80), Api),
    http.server.ThreadingHTTPServer(("", 8080), functools.partial(Files, directory=sys.argv[1])),
    socketserver.ThreadingTCPServer(("", 7007), Echo),
    socketserver.ThreadingTCPServer(("", 7008), Echo),
    socketserver.UDPServer(("", 7007), Datagrams),
]
for server in servers:
    threading.Thread(target=server.serve_forever).start()
os.mkdir(f"{sys.argv[1]}/ready-{os.getpid()}")
