//! Credentials that expire, files that are forbidden and downloads that stall, made by a proxy in front of a real S3 server.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use crate::s3_server::S3Server;
use crate::support::*;

#[derive(Clone, Copy)]
enum Fault {
    None,
    ExpiredToken,
    /// A download of a file with this in its name gets no answer.
    Stall(&'static str),
    /// Any request for such a file is refused.
    Forbid(&'static str),
}

struct Proxy {
    port: u16,
    fault: Arc<Mutex<Fault>>,
    requests: Arc<Mutex<Vec<String>>>,
}

impl Proxy {
    fn before(server: &S3Server, fault: Fault) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let proxy = Self { port, fault: Arc::new(Mutex::new(fault)), requests: Arc::default() };
        let (upstream, fault, requests) = (server.s3_port(), proxy.fault.clone(), proxy.requests.clone());
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let (fault, requests) = (fault.clone(), requests.clone());
                std::thread::spawn(move || relay(client, upstream, &fault, &requests));
            }
        });
        proxy
    }

    fn set(&self, fault: Fault) {
        *self.fault.lock().unwrap() = fault;
    }

    fn evaluate(&self) -> String {
        format!("{} {EVALUATE} --model_dir s3://runs/run --poll_interval 0.2", S3Server::env_through(self.port))
    }
}

fn relay(
    mut client: TcpStream,
    upstream: u16,
    fault: &Mutex<Fault>,
    requests: &Mutex<Vec<String>>,
) -> std::io::Result<()> {
    let mut server = TcpStream::connect(("127.0.0.1", upstream))?;
    let (mut from_server, mut to_client) = (server.try_clone()?, client.try_clone()?);
    std::thread::spawn(move || std::io::copy(&mut from_server, &mut to_client));
    let mut buffer = vec![0; 1 << 16];
    while let len @ 1.. = client.read(&mut buffer)? {
        let text = String::from_utf8_lossy(&buffer[..len]);
        let head = text.split("\r\n\r\n").next().unwrap_or_default();
        requests.lock().unwrap().push(head.to_lowercase());
        let fault = *fault.lock().unwrap();
        match fault {
            Fault::ExpiredToken => {
                let body = "<Error><Code>ExpiredToken</Code><Message>The provided token has expired.</Message></Error>";
                write!(
                    client,
                    "HTTP/1.1 400 Bad Request\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}",
                    body.len()
                )?;
                break;
            }
            Fault::Forbid(name) if head.contains(name) => {
                write!(client, "HTTP/1.1 403 Forbidden\r\nConnection: close\r\nContent-Length: 0\r\n\r\n")?;
                break;
            }
            Fault::Stall(name) if head.starts_with("GET /runs/run/") && head.contains(name) => {}
            _ => server.write_all(&buffer[..len])?,
        }
    }
    server.shutdown(Shutdown::Both)
}

fn uploaded_run() -> (Scratch, S3Server) {
    let scratch = Scratch::trained();
    let server = S3Server::new();
    server.upload(&scratch, "run");
    (scratch, server)
}

#[test]
#[ignore = "needs SeaweedFS's weed"]
fn credentials_that_expire_end_the_command() {
    let (scratch, server) = uploaded_run();
    server.delete("run/DONE");
    let proxy = Proxy::before(&server, Fault::None);
    let mut evaluator = scratch.start(&proxy.evaluate());
    let mut trainer = scratch.start(&format!(
        "{} {TRAIN} --model_dir s3://runs/other --train_epochs 100000 --save_checkpoints_steps 20 --threads 1",
        S3Server::env_through(proxy.port)
    ));
    evaluator.says("(step 18,");
    trainer.says("saved model.ckpt-20");
    proxy.set(Fault::ExpiredToken);
    for process in [&mut evaluator, &mut trainer] {
        let log = process.ends(1).says("AWS_ACCESS_KEY_ID").log();
        let error = log.lines().rfind(|line| line.contains("error: ")).unwrap();
        // The answer to a HEAD request has no body, so it cannot name the cause.
        let cause = if error.contains("cannot look at") { "400 Bad Request" } else { "ExpiredToken" };
        assert!(error.contains(cause), "{log}");
    }
}

#[test]
#[ignore = "needs SeaweedFS's weed"]
fn a_stalled_download_is_named_and_holds_nothing_up() {
    let (scratch, server) = uploaded_run();
    let proxy = Proxy::before(&server, Fault::Stall("model.ckpt-12.safetensors"));
    let evaluate = format!("env AWS_READ_TIMEOUT=1s {}", proxy.evaluate());
    let mut evaluator = scratch.run(&format!("{evaluate} --eval_timeout 8"));
    evaluator.says("cannot read s3://runs/run/model.ckpt-12.safetensors").says("(step 18,").says("(--eval_timeout)");
    assert_eq!(server.get("run/eval/scores/12.json"), None);

    proxy.set(Fault::None);
    scratch.run(&evaluate).ends(0).says("3 checkpoints scored");
    // Google lets caches keep a public file for an hour unless it says otherwise.
    let requests = proxy.requests.lock().unwrap();
    let mut tables = requests.iter().filter(|head| head.starts_with("put /runs/run/results.tsv")).peekable();
    assert!(tables.peek().is_some() && tables.all(|head| head.contains("cache-control: no-cache")));
}

#[test]
#[ignore = "needs SeaweedFS's weed"]
fn a_forbidden_file_costs_only_its_own_row_and_held_ones_are_found_again() {
    use crate::other_trainers::{FOREIGN, plain};

    let (scratch, server) = (Scratch::new(), S3Server::new());
    (1..=4).for_each(|epoch| server.put(&format!("run/epoch_{epoch}.pt"), &plain()));
    let proxy = Proxy::before(&server, Fault::Forbid("epoch_3.pt"));
    let evaluate = format!("{} {FOREIGN} --model_dir s3://runs/run", S3Server::env_through(proxy.port));
    scratch.run(&format!("{evaluate} --slices absent.csv")).ends(1).says("cache/held").says("still holds");
    server.delete("run/epoch_1.pt");

    let began = std::time::Instant::now();
    scratch.run(&format!("{evaluate} --once")).ends(3).says("epoch_3.pt is recorded as corrupt").says("403 Forbidden");
    assert!(began.elapsed().as_secs() < 50, "it waited as it does for a bucket that refuses everything");
    let table = server.text("run/results.tsv");
    assert_eq!(Vec::from_iter(table.lines().skip(1).map(|row| &row[..1])), ["1", "2", "4"]);
}

#[test]
fn google_credentials_of_another_type_are_named() {
    let scratch = Scratch::empty();
    scratch.write(
        "federated.json",
        r#"{"type": "external_account", "audience": "none", "token_url": "http://127.0.0.1:9"}"#,
    );
    let env = "env GOOGLE_BASE_URL=http://127.0.0.1:9 GOOGLE_APPLICATION_CREDENTIALS=federated.json";
    scratch
        .run(&format!("{env} {EVALUATE} --model_dir gs://runs/a"))
        .ends(1)
        .says("of type external_account are not supported");
}
