"""The first process in a pod's namespaces. It makes sockets and starts programs there, for the node."""

import json
import os
import socket
import subprocess
import sys
import threading


def report_exit(process, status):
    code = process.wait()
    os.write(status, str(code if code >= 0 else 128 - code).encode())
    os.close(status)


def spawn(argv, stdin, stdout, stderr, status):
    process = subprocess.Popen(argv, stdin=stdin, stdout=stdout, stderr=stderr, start_new_session=True)
    handle = os.pidfd_open(process.pid)
    for descriptor in (stdin, stdout, stderr):
        os.close(descriptor)
    threading.Thread(target=report_exit, args=(process, status), daemon=True).start()
    return handle


node = socket.socket(fileno=int(sys.argv[1]))
while (message := socket.recv_fds(node, 2**18, 4))[0]:
    argv = json.loads(message[0])
    made = spawn(argv, *message[1]) if argv else socket.socket().detach()
    socket.send_fds(node, [b"."], [made])
    os.close(made)
