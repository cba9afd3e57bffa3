"""Just enough of a W&B server, on loopback, for the real client. It stores no files."""

import gzip
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class WandbServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs, self.views, self.alerts = {}, [], []
        self.history = []
        """Every row that arrived, so that a double shows."""
        self.exit_codes = []
        self.stream_status = 200
        self.refused = 0
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def handle_error(self, *_):
        """Clients get killed in mid-request."""

    def stream(self, body):
        lines = body.get("files", {}).get("wandb-history.jsonl", {}).get("content", [])
        self.history += map(json.loads, lines)
        if body.get("complete"):
            self.exit_codes.append(body["exitcode"])
        return {}

    def graphql(self, query, variables):
        match re.search(r"(?:query|mutation)\s+(\w+)", query)[1].lower():
            case "upsertbucket":
                name = variables.get("name") or variables["id"]
                self.runs.setdefault(name, {}).update({k: v for k, v in variables.items() if v})
                project = {"name": self.runs[name]["project"], "entity": {"name": "team"}}
                bucket = {"id": name, "name": name, "project": project}
                return {"upsertBucket": {"bucket": bucket}}
            case "runresumestatus" if variables["name"] in self.runs:
                bucket = {
                    "name": variables["name"],
                    "historyLineCount": len(self.history),
                    "eventsLineCount": 0,
                    "logLineCount": 0,
                    "historyTail": json.dumps([json.dumps(row) for row in self.history[-1:]]),
                    "eventsTail": "[]",
                    "summaryMetrics": "{}",
                    "config": "{}",
                    "wandbConfig": '{"t": 1}',
                }
                return {"model": {"bucket": bucket}}
            case "artifacttype":
                return {"project": None}
            case "createartifact" | "createrunfiles":
                return None
            case "notifyscriptablerunalert":
                self.alerts.append(variables["title"])
            case "upsertview2" | "upsertview":
                self.views.append(variables)
                return {"upsertView": {"view": {"id": "1", "name": variables["name"]}}}
            case name if "viewer" in name or "defaultentity" in name:
                return {"viewer": {"id": "1", "entity": "team", "username": "user"}}
        return {}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        data = self.rfile.read(int(self.headers["Content-Length"]))
        body = json.loads(gzip.decompress(data) if self.headers["Content-Encoding"] else data)
        status, answer = 200, {}
        if self.path.endswith("/graphql"):
            found = self.server.graphql(body["query"], body.get("variables") or {})
            answer = {"errors": [{"message": "not here"}]} if found is None else {"data": found}
        elif (status := self.server.stream_status) == 200:
            answer = self.server.stream(body)
        else:
            self.server.refused += 1
        content = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass
