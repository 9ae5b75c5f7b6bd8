"""Small HTTP servers on loopback: a webhook, and a stand-in for the API of Kubeflow Pipelines."""

import json
import threading
import uuid
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from google.protobuf.json_format import ParseDict
from kfp.pipeline_spec import pipeline_spec_pb2


@contextmanager
def listening(answer):
    """Yields an address at which `answer(method, path, query, body, headers)` gives the status and the body."""

    class Handler(BaseHTTPRequestHandler):
        def handle_one(self):
            url, sent = urlsplit(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, body = answer(
                self.command, url.path, dict(parse_qsl(url.query)), json.loads(sent or "{}"), self.headers
            )
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        do_GET = do_POST = handle_one

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class Webhook(list):
    status = 200

    def __call__(self, method, path, query, body, headers):
        self.append(body)
        return self.status, {}

    def of(self, event):
        return [body for body in self if body["event"] == event]


class Kubeflow:
    """The v2beta1 routes that Firstlight uses. Nothing runs: each look at a run takes its state from `fate(run)`."""

    TOKEN = "a-token-for-tests"

    def __init__(self):
        self.experiments, self.runs, self.fate = [], [], lambda run: "SUCCEEDED"

    def __call__(self, method, path, query, body, headers):
        if headers.get("Authorization") != f"Bearer {self.TOKEN}":
            return 401, {"code": 16, "message": "Unauthenticated"}
        match method, *path.removeprefix("/apis/v2beta1/").replace(":", "/").split("/"):
            case "GET", "experiments":
                return 200, _listed("experiments", self.experiments, query, "namespace")
            case "POST", "experiments":
                self.experiments.append(body | {"experiment_id": str(uuid.uuid4())})
                return 200, self.experiments[-1]
            case "GET", "runs":
                return 200, _listed("runs", self.runs, query, "experiment_id")
            case "POST", "runs":
                return self._create(body)
            case "GET", "runs", run_id:
                run = self._run(run_id)
                if run["state"] in ("PENDING", "RUNNING"):
                    run["state"] = self.fate(run)
                return 200, run
            case "POST", "runs", run_id, "terminate":
                self._run(run_id)["state"] = "CANCELING"
                return 200, {}
        return 404, {"code": 5, "message": "Not Found"}

    def _run(self, run_id):
        return next(run for run in self.runs if run["run_id"] == run_id)

    def _create(self, run):
        spec = ParseDict(run["pipeline_spec"]["pipeline_spec"], pipeline_spec_pb2.PipelineSpec())
        ParseDict(run["pipeline_spec"]["platform_spec"], pipeline_spec_pb2.PlatformSpec())
        known = run["experiment_id"] in [experiment["experiment_id"] for experiment in self.experiments]
        if not known or set(run["runtime_config"]["parameters"]) - set(spec.root.input_definitions.parameters):
            return 400, {"code": 3, "message": "Invalid input"}
        self.runs.append(run | {"run_id": str(uuid.uuid4()), "state": "PENDING"})
        return 200, self.runs[-1]


def _listed(name, rows, query, scope):
    rows = [row for row in rows if row.get(scope) == query[scope]]
    for predicate in json.loads(query.get("filter", "{}")).get("predicates", []):
        assert predicate["operation"] in (1, "EQUALS")
        rows = [row for row in rows if row[predicate["key"]] == predicate["stringValue"]]
    rows = rows[::-1] if query.get("sort_by") == "created_at desc" else rows
    # As in any protobuf JSON, an empty list is left out.
    return {name: rows[: int(query.get("page_size", 20))], "total_size": len(rows)} if rows else {}
