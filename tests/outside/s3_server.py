"""SeaweedFS on the loopback interface, with keys that are made up."""

import json
import socket
import subprocess
import time
import urllib.request

KEY_ID, SECRET = "DAWNWATCHTESTKEY", "only-for-the-loopback-server"
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def is_free(port):
    with socket.socket() as probe:
        try:
            probe.bind(("127.0.0.1", port))
        except OSError:
            return False
    return True


class S3Server:
    """With the bucket `runs`. Each part of the server takes a port, and the one 10,000 above it."""

    def __init__(self, home):
        self.first_port = next(
            first
            for first in range(10_200, 11_000, 4)
            if all(is_free(first + part + above) for part in range(4) for above in (0, 10_000))
        )
        master, volume, filer, s3 = range(self.first_port, self.first_port + 4)
        identities = [
            {"name": "test", "credentials": [{"accessKey": KEY_ID, "secretKey": SECRET}], "actions": ["Admin"]},
            {"name": "anonymous", "actions": ["Read", "List"]},
        ]
        (home / "s3.json").write_text(json.dumps({"identities": identities}))
        command = (
            f"weed server -dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.port={master} -master.peers=none "
            f"-master.telemetry=false -master.volumeSizeLimitMB=256 -volume.max=64 -volume.port={volume} -filer "
            f"-filer.port={filer} -filer.localSocket=filer.sock -s3 -s3.port={s3} -s3.localSocket=s3.sock "
            "-s3.port.iceberg=0 -s3.config=s3.json"
        )
        self.process = subprocess.Popen(command.split(), cwd=home, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def wait_until_ready(self):
        deadline = time.monotonic() + 120
        while True:
            try:
                self.put("first", b"1")
                socket.create_connection(("127.0.0.1", self.first_port + 3)).close()
                return
            except OSError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.2)

    def put(self, name, content):
        url = f"http://127.0.0.1:{self.first_port + 2}/buckets/runs/{name}"
        headers = {"Content-Type": "application/octet-stream"}
        DIRECT.open(urllib.request.Request(url, content, headers, method="PUT")).close()

    def upload(self, folder, name):
        for path in folder.rglob("*"):
            if path.is_file():
                self.put(f"{name}/{path.relative_to(folder)}", path.read_bytes())

    def environment(self):
        """For `s3://`, and for reading through `gs://`."""
        address = f"http://127.0.0.1:{self.first_port + 3}"
        key = {"disable_oauth": True, "client_email": "", "private_key": "", "private_key_id": ""}
        return {
            "AWS_ENDPOINT_URL": address,
            "AWS_ENDPOINT_URL_S3": address,
            "AWS_ACCESS_KEY_ID": KEY_ID,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_REGION": "us-east-1",
            "GOOGLE_BASE_URL": address,
            "GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps(key),
            "GOOGLE_SKIP_SIGNATURE": "true",
            "NO_PROXY": "127.0.0.1",
        }
