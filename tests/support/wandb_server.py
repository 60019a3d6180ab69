"""A stand-in for the W&B server on loopback, which keeps runs and can delete them."""

import gzip
import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class StoredRun:
    group: str | None = None
    config: str = "{}"
    history: list[dict] = field(default_factory=list)
    exit_codes: list[int] = field(default_factory=list)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        status, answer = 200, {}
        if self.path.endswith("/file_stream"):
            self.append(self.server.runs[self.path.split("/")[-2]], json.loads(body))
        elif self.path == "/graphql":
            request = json.loads(body)
            status, answer = self.answer(request["query"], request.get("variables") or {})
        text = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", len(text))
        self.end_headers()
        self.wfile.write(text)

    def append(self, run, request):
        lines = (request.get("files") or {}).get("wandb-history.jsonl", {}).get("content", [])
        run.history += map(json.loads, lines)
        if request.get("complete"):
            run.exit_codes.append(request["exitcode"])

    def answer(self, query, variables):
        """Returns the status and the JSON of the answer to a GraphQL request."""
        if "RunResumeStatus" in query:
            return 200, {"data": {"model": {"bucket": self.resume_status(variables["name"])}}}
        if "upsertBucket" in query:
            return self.upsert(variables)
        if "createRunFiles" in query:
            return 200, {"data": {"createRunFiles": {"uploadHeaders": [], "files": []}}}
        return 200, {"data": {"viewer": {"id": "user", "entity": "team", "flags": "{}"}}}

    def resume_status(self, name):
        run = self.server.runs.get(name)
        if not run:
            return None
        return {
            "name": name,
            "config": run.config,
            "wandbConfig": '{"t": 1}',
            "summaryMetrics": "{}",
            "historyTail": json.dumps([json.dumps(row) for row in run.history[-1:]]),
            "historyLineCount": len(run.history),
            "eventsTail": "[]",
            "eventsLineCount": 0,
            "logLineCount": 0,
        }

    def upsert(self, variables):
        name = variables.get("name") or variables["id"]
        if name in self.server.deleted:
            message = f"run {name} was previously created and deleted; try a new run id"
            return 409, {"errors": [{"message": message}]}
        run = self.server.runs.setdefault(name, StoredRun())
        run.group = variables.get("groupName") or run.group
        run.config = variables.get("config") or run.config
        project = {"name": "recipe-runner", "entity": {"name": "team"}}
        bucket = {"id": name, "name": name, "project": project}
        return 200, {"data": {"upsertBucket": {"bucket": bucket, "inserted": True}}}

    def log_message(self, *unused):
        pass


class WandbServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.runs = {}
        self.deleted = set()

    def delete_all(self):
        """Deletes every run, after which the server refuses their ids, as W&B does."""
        self.deleted.update(self.runs)
        self.runs.clear()


@contextmanager
def serving():
    with WandbServer() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
