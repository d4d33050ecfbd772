//! SeaweedFS on the loopback interface. Commands get its address and its made-up keys, so nothing else is contacted.

use std::net::TcpListener;
use std::sync::atomic::{AtomicU16, Ordering};

use crate::support::*;

pub const KEY_ID: &str = "DAWNWATCHTESTKEY";
pub const SECRET: &str = "only-for-the-loopback-server";
/// Each part of the server takes a port, and the one 10,000 above it.
const PARTS: u16 = 4;

pub struct S3Server {
    home: Scratch,
    /// The master's; the volume server's, the filer's and S3's follow.
    port: u16,
    process: Option<Process>,
}

/// Below those that the system hands out, so that none is taken during a restart.
fn free_ports() -> u16 {
    static NEXT: AtomicU16 = AtomicU16::new(0);
    let is_free = |port: u16| [port, port + 10_000].iter().all(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok());
    let candidates = std::iter::repeat_with(|| {
        11_000 + (std::process::id() % 100) as u16 * 100 + NEXT.fetch_add(PARTS, Ordering::SeqCst)
    });
    candidates.take(100).find(|&first| (first..first + PARTS).all(is_free)).unwrap()
}

fn agent() -> ureq::Agent {
    ureq::Agent::config_builder().proxy(None).build().into()
}

impl S3Server {
    /// With the bucket `runs`.
    pub fn new() -> Self {
        let mut server = Self { home: Scratch::new(), port: free_ports(), process: None };
        let keys = serde_json::json!({"identities": [
            {"name": "test", "credentials": [{"accessKey": KEY_ID, "secretKey": SECRET}], "actions": ["Admin"]},
            {"name": "anonymous", "actions": ["Read", "List"]}]});
        server.home.write("s3.json", keys.to_string());
        server.start();
        wait_until("the server takes a file", || agent().put(server.url("first")).send("1").is_ok());
        wait_until("the server speaks S3", || std::net::TcpStream::connect(("127.0.0.1", server.port + 3)).is_ok());
        server
    }

    pub fn start(&mut self) {
        let [master, volume, filer, s3] = [0, 1, 2, 3].map(|part| self.port + part);
        self.process = Some(self.home.start(&format!(
            "weed server -dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.port={master} -master.peers=none \
             -master.telemetry=false -master.volumeSizeLimitMB=256 -volume.max=64 -volume.port={volume} -filer \
             -filer.port={filer} -filer.localSocket=filer.sock -s3 -s3.port={s3} -s3.localSocket=s3.sock \
             -s3.port.iceberg=0 -s3.config=s3.json"
        )));
    }

    pub fn kill(&mut self) {
        self.process = None;
    }

    /// What a command line begins with to use this server.
    pub fn env(&self) -> String {
        Self::env_through(self.s3_port())
    }

    pub fn s3_port(&self) -> u16 {
        self.port + 3
    }

    /// The same through a proxy on the loopback interface.
    pub fn env_through(port: u16) -> String {
        format!(
            "env -u AWS_SESSION_TOKEN AWS_ENDPOINT_URL=http://127.0.0.1:{0} AWS_ENDPOINT_URL_S3=http://127.0.0.1:{0} \
             AWS_ACCESS_KEY_ID={KEY_ID} AWS_SECRET_ACCESS_KEY={SECRET} AWS_REGION=us-east-1 NO_PROXY=127.0.0.1",
            port
        )
    }

    /// The same for reading through `gs://`, whose requests are S3's but for their signatures and conditions.
    pub fn google_env(&self) -> String {
        let key = r#"{"disable_oauth": true, "client_email": "", "private_key": "", "private_key_id": ""}"#;
        format!(
            "env GOOGLE_BASE_URL=http://127.0.0.1:{} GOOGLE_SERVICE_ACCOUNT_KEY='{key}' GOOGLE_SKIP_SIGNATURE=true NO_PROXY=127.0.0.1",
            self.port + 3
        )
    }

    /// Through the filer's own interface, which shares no code with ours.
    fn url(&self, name: &str) -> String {
        format!("http://127.0.0.1:{}/buckets/runs/{name}", self.port + 2)
    }

    pub fn put(&self, name: &str, bytes: &[u8]) {
        agent().put(self.url(name)).send(bytes).unwrap();
    }

    pub fn delete(&self, name: &str) {
        agent().delete(self.url(name)).call().unwrap();
    }

    pub fn get(&self, name: &str) -> Option<Vec<u8>> {
        agent().get(self.url(name)).call().ok()?.body_mut().with_config().limit(1 << 30).read_to_vec().ok()
    }

    pub fn text(&self, name: &str) -> String {
        String::from_utf8(self.get(name).unwrap_or_default()).unwrap()
    }

    /// Copies a folder of `scratch` into the bucket, under the same name.
    pub fn upload(&self, scratch: &Scratch, folder: &str) {
        for name in scratch.names(folder, "").iter().map(|name| format!("{folder}/{name}")) {
            if scratch.path(&name).is_dir() {
                self.upload(scratch, &name)
            } else {
                self.put(&name, &scratch.bytes(&name))
            }
        }
    }

    pub fn download(&self, name: &str, scratch: &Scratch) {
        scratch
            .write(&format!("fetched/{name}"), self.get(name).unwrap_or_else(|| panic!("{name} is not in the bucket")));
    }
}
