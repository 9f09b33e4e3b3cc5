"""Starts Pythons that have torch, or more, imported already. Importing would otherwise take most of the tests' time.

    python fork_server.py serve SOCKET MODULE...
    python -S fork_server.py run SOCKET (SCRIPT | -c CODE | -m MODULE) ARGUMENT...

`run` stands in for a new Python. The server forks one that has the caller's streams, folder and environment, and that
exits as any Python does. `run` ends with the same status; if it is killed first, so is the fork.
"""

import contextlib
import json
import os
import select
import signal
import socket
import sys
import threading


def run(address, *arguments):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        server.connect(address)
        socket.send_fds(server, [json.dumps([arguments, os.getcwd(), dict(os.environ)]).encode()], [0, 1, 2])
        status = int(server.recv(16))
    if status < 0:
        with contextlib.suppress(OSError):  # SIGKILL has no handler.
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status)


def serve(address, *modules):
    """Returns in each fork, with what it is to run. The server ends when its standard input does."""
    import gc
    import importlib

    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(address)
    listener.listen(64)
    print("listening", flush=True)
    for name in modules:
        importlib.import_module(name)
    gc.freeze()  # Collections would copy every page of the server's, and take most of a second at exit.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while listener in select.select([listener, 0], [], [])[0]:
        with listener.accept()[0] as client:
            if os.fork() == 0:
                listener.close()
                return fork_and_watch(client)
    os._exit(0)


def fork_and_watch(client):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    request, streams, _, _ = socket.recv_fds(client, 1 << 18, 3)
    if (child := os.fork()) == 0:
        os.setsid()
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
            os.close(stream)
        return json.loads(request)
    try:
        threading.Thread(target=lambda: client.recv(1) or os.kill(child, signal.SIGKILL), daemon=True).start()
        client.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    finally:
        os._exit(0)


def become(arguments, folder, environment):
    """Does what Python and those modules do as they start."""
    import runpy
    import types

    import numpy
    import torch

    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    numpy.random.seed()
    torch.default_generator.seed()
    if "OMP_NUM_THREADS" in environment:
        torch.set_num_threads(int(environment["OMP_NUM_THREADS"]))
    paths = list(filter(None, environment.get("PYTHONPATH", "").split(os.pathsep)))
    sys.path[:1] = [os.path.dirname(os.path.abspath(arguments[0])) if arguments[0][0] != "-" else "", *paths]
    for path in paths:
        if os.path.exists(customise := os.path.join(path, "sitecustomize.py")):
            runpy.run_path(customise)
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    elif arguments[0] == "-c":
        sys.argv = ["-c", *arguments[2:]]
        exec(compile(arguments[1], "<string>", "exec"), vars(main))
    else:
        sys.argv, main.__file__ = arguments, os.path.abspath(arguments[0])
        with open(main.__file__, "rb") as file:
            code = compile(file.read(), main.__file__, "exec")
        exec(code, vars(main))


if __name__ == "__main__":
    if sys.argv[1] == "run":
        run(*sys.argv[2:])
    become(*serve(*sys.argv[2:]))
