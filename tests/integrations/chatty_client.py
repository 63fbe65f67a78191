"""A client library that does its work, and its logging, on a thread of its own."""

import logging
import queue
import threading

log = logging.getLogger("chatty")


class Client:
    def __init__(self):
        self.sent = []
        self._jobs = queue.Queue()
        threading.Thread(target=self._serve, daemon=True).start()

    def send(self, rows):
        self.call(self._send, rows)

    def call(self, *job):
        self._jobs.put(job)
        self._jobs.join()

    def connect(self):
        log.info("connecting")

    def _send(self, rows):
        log.info("sending")
        self.sent += rows

    def _serve(self):
        while True:
            function, *args = self._jobs.get()
            function(*args)
            self._jobs.task_done()
