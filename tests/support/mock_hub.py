"""As much of Hugging Face's and ModelScope's HTTP APIs as an upload uses, on a loopback port."""

import base64
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "hf_TheOnlyGoodToken"
READ_TOKEN = "hf_TokenThatOnlyReads"


class MockHub(ThreadingHTTPServer):
    """`fault` is what happens to a commit: None, "error" or "hang"."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.private, self.blobs, self.commits = {}, {}, {}, []
        self.fault, self.released = None, threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self.released.set()
        self.shutdown()
        self.server_close()

    def answer(self, method, path, body, credentials):
        if path.startswith("/blobs/"):
            self.blobs[path.removeprefix("/blobs/")] = body
            return 200, {}
        if TOKEN not in credentials and READ_TOKEN not in credentials:
            return 401, {"error": f"Invalid credentials {credentials}", "Message": f"Invalid {credentials}"}
        if READ_TOKEN in credentials and (method != "GET" or path.endswith("/write")):
            return 403, {"error": "This token cannot write"}
        if "/commit/" in path and self.fault == "hang":
            self.released.wait(120)
        if "/commit/" in path and self.fault:
            return 400, {"error": "The storage is full", "Message": "The storage is full"}
        found = re.search(r"/(?:models/)?(?!api/|v1/|repos/|models/)([\w-]+/[\w-]+)", path.split("/models", 1)[-1])
        serve = self._modelscope if "/v1/" in path else self._hugging_face
        return serve(method, path, body, found and found[1])

    def _create(self, name, private):
        self.files[name], self.private[name] = {}, private

    def _hugging_face(self, method, path, body, name):
        if path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked['organization'] or 'me'}/{asked['name']}"
            if name in self.files:
                return 409, {"url": f"{self.url}/{name}"}
            self._create(name, asked.get("visibility") == "private" or bool(asked.get("private")))
            return 200, {"url": f"{self.url}/{name}"}
        if "/preupload/" in path:
            paths = [file["path"] for file in json.loads(body)["files"]]
            modes = {one: "lfs" if one.endswith((".safetensors", ".gguf")) else "regular" for one in paths}
            return 200, {"files": [{"path": one, "uploadMode": modes[one], "shouldIgnore": False} for one in paths]}
        if path.endswith("/objects/batch"):
            upload = {one["oid"]: {"href": f"{self.url}/blobs/{one['oid']}"} for one in json.loads(body)["objects"]}
            objects = [one | {"actions": {"upload": upload[one["oid"]]}} for one in json.loads(body)["objects"]]
            return 200, {"transfer": "basic", "objects": objects}
        if "/commit/" in path:
            for line in map(json.loads, body.splitlines()):
                kind, value = line["key"], line["value"]
                if kind == "header":
                    self.commits.append((path.rpartition("/")[2], value["summary"]))
                elif kind == "deletedFile":
                    del self.files[name][value["path"]]
                else:
                    content = self.blobs[value["oid"]] if kind == "lfsFile" else base64.b64decode(value["content"])
                    self.files[name][value["path"]] = content
            return 200, {"commitUrl": f"{self.url}/{name}/commit/{'0' * 40}", "commitOid": "0" * 40}
        if "/tree/" in path:
            return 200, [{"type": "file", "path": file, "size": 1, "oid": "0"} for file in self.files[name]]
        if path == f"/api/models/{name}":
            return 200, {"id": name, "private": self.private[name]}
        return 200, {}

    def _modelscope(self, method, path, body, name):
        if path.endswith("/users/me"):
            return 200, {"success": True, "data": {"username": "me"}}
        if path == "/api/v1/models":
            asked = json.loads(body)
            if (name := f"{asked['Path']}/{asked['Name']}") in self.files:
                return 409, {"Message": "The model already exists"}
            self._create(name, asked["Visibility"] == 1)
            return 200, {"Code": 200, "Data": {}}
        if name not in self.files:
            return 404, {"Message": "Not found"}
        if path.endswith("/objects/batch"):
            oids = [one["oid"] for one in json.loads(body)["objects"]]
            objects = [{"oid": oid, "actions": {"upload": {"href": f"{self.url}/blobs/{oid}"}}} for oid in oids]
            return 200, {"Code": 200, "Data": {"objects": objects}}
        if "/commit/" in path:
            for action in json.loads(body)["actions"]:
                content = (
                    self.blobs[action["sha256"]] if action["type"] == "lfs" else base64.b64decode(action["content"])
                )
                self.files[name][action["path"]] = content
        data = {"id": name, "private": self.private[name]}
        return 200, {"success": True, "data": data, "Code": 200, "Data": {"Visibility": 1 if data["private"] else 5}}


class _Handler(BaseHTTPRequestHandler):
    def _serve(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        credentials = self.headers.get("Authorization", "") + self.headers.get("Cookie", "")
        status, answer = self.server.answer(self.command, self.path.partition("?")[0], body, credentials)
        data = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = do_PUT = _serve

    def log_message(self, *_):
        pass
