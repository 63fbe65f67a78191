"""The program behind `ClickHouseServer`: as much of ClickHouse's HTTP interface as its driver uses."""

import base64
import json
import re
import sys
import tempfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import chdb

NOT_SETTINGS = re.compile("query|query_id|database|wait_end_of_query|client_protocol_version|.*http.*")


def run(statement, settings, database):
    connection = chdb.connect("data")
    try:
        connection.query(f"USE `{database}`")
        for name, value in settings.items():
            connection.query(f"SET {name} = '{value}'")
        if insert := re.match(rb"(INSERT INTO .*) FORMAT (\w+)\n", statement):
            with tempfile.NamedTemporaryFile(dir=".", buffering=0) as data:
                data.write(statement[insert.end() :])
                connection.query(
                    f"{insert[1].decode()} FROM INFILE '{data.name}' FORMAT {insert[2].decode()}"
                )
            return b""
        named = re.search(rb"FORMAT (\w+)\s*$", statement)
        return connection.query(statement.decode(), named[1].decode() if named else "TabSeparated").bytes()
    finally:
        connection.close()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        config = json.loads(Path("config.json").read_text())
        parameters = dict(parse_qsl(urlsplit(self.path).query))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        statement = (parameters.get("query", "").encode() + b"\n" + body).lstrip()
        settings = {name: value for name, value in parameters.items() if not NOT_SETTINGS.fullmatch(name)}
        login = base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic ")).decode()
        if self.path == "/admin":
            statement += b" FORMAT JSONEachRow" if statement.startswith(b"SELECT") else b""
        elif config["password"] not in (None, login.partition(":")[2]):
            return self.fail("Code: 516. DB::Exception: Authentication failed. (AUTHENTICATION_FAILED)")
        elif config["answer_inserts"] and statement.startswith(b"INSERT"):
            status, headers, text = config["answer_inserts"]
            return self.answer(status, headers, text.encode())
        try:
            result = run(statement, config["profile"] | settings, parameters.get("database", "default"))
        except Exception as error:
            return self.fail(str(error))
        return self.answer(200, {}, result)

    def do_GET(self):
        self.answer(200, {}, b"Ok.\n")

    def fail(self, text):
        code = re.search(r"Code: (\d+)", text)
        self.answer(500, {"X-ClickHouse-Exception-Code": code[1] if code else "1001"}, text.encode())

    def answer(self, status, headers, body):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)


if __name__ == "__main__":
    engine = chdb.connect("data")  # keeps it running between requests
    ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
