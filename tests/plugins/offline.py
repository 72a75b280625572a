"""A plugin that stops and notes each attempt of the job to reach any server but the test's own."""

import os
import sys


def allow_only_the_tests_server(event, arguments):
    if event == "socket.getaddrinfo" and arguments[:2] != ("127.0.0.1", int(os.environ["OFFLINE_EXCEPT_PORT"])):
        print(f"The job tried to reach {arguments[0]}.", flush=True)
        raise OSError("The test allows no other server.")


sys.addaudithook(allow_only_the_tests_server)
