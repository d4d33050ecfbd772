//! `hf:OWNER/MODEL`, against a mock of the Hugging Face Hub on the loopback interface.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};

use xxhash_rust::xxh3::xxh3_64;

use crate::other_trainers::plain;
use crate::support::*;

const FIRST: &str = "1111111111111111111111111111111111111111";
const SECOND: &str = "2222222222222222222222222222222222222222";
const WEIGHTS: &str = "pytorch_model.bin";
/// Where Python's client keeps `me/net`, when `HF_HOME` is `hf`.
const CACHED: &str = "hf/hub/models--me--net";

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    HangsUp,
    StaysSilent,
    /// The download of the weights gives an error page.
    StorageFails,
    /// The weights are said to have 9 GiB.
    HugeWeights,
    /// The download of the weights gives a short page, and calls that a success.
    StorageSendsAPage,
    /// It has the files, as a plain file server would, but no API.
    NoApi,
    /// The next request finds it busy.
    BusyOnce,
}

/// The hub has one model, `me/net`, which was once called `old/net`. Its commits differ only in their `config.json`.
struct State {
    main: &'static str,
    token: Option<&'static str>,
    fault: Option<Fault>,
    /// The method and path of each request.
    requests: Vec<String>,
    storage_saw_token: bool,
}

struct Request {
    method: String,
    path: String,
    token: Option<String>,
}

struct Response {
    status: u16,
    headers: String,
    body: Vec<u8>,
}

impl Response {
    fn new(status: u16, body: impl Into<Vec<u8>>) -> Self {
        Self { status, headers: String::new(), body: body.into() }
    }

    fn with(mut self, name: &str, value: impl std::fmt::Display) -> Self {
        self.headers += &format!("{name}: {value}\r\n");
        self
    }
}

fn read_request(stream: &TcpStream) -> Request {
    let lines = BufReader::new(stream).lines().map_while(Result::ok);
    let lines: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
    let words: Vec<&str> = lines[0].split(' ').collect();
    let token = lines.iter().find_map(|line| line.strip_prefix("authorization: Bearer "));
    Request { method: words[0].into(), path: words[1].into(), token: token.map(String::from) }
}

/// Answers requests on a port of its own, and returns its address.
fn listen(state: Arc<Mutex<State>>, answer: impl Fn(&mut State, &Request) -> Response + Send + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        let mut unanswered = Vec::new();
        for mut stream in listener.incoming().flatten() {
            let request = read_request(&stream);
            let mut state = state.lock().unwrap();
            state.requests.push(format!("{} {}", request.method, request.path));
            match state.fault {
                Some(Fault::HangsUp) => drop(stream),
                Some(Fault::StaysSilent) => unanswered.push(stream),
                _ => {
                    let Response { status, headers, body } = answer(&mut state, &request);
                    let len = body.len();
                    write!(
                        stream,
                        "HTTP/1.1 {status} X\r\nConnection: close\r\nContent-Length: {len}\r\n{headers}\r\n"
                    )
                    .unwrap();
                    if request.method == "GET" {
                        stream.write_all(&body).unwrap();
                    }
                }
            }
        }
    });
    address
}

/// The hub redirects large files to another host.
fn answer_as_storage(state: &mut State, request: &Request) -> Response {
    state.storage_saw_token |= request.token.is_some();
    match state.fault {
        Some(Fault::StorageFails) => Response::new(403, "the link has expired"),
        Some(Fault::StorageSendsAPage) => Response::new(200, "please log in"),
        _ => Response::new(200, plain()),
    }
}

fn answer_as_hub(state: &mut State, request: &Request, storage: &str) -> Response {
    if state.fault.take_if(|fault| *fault == Fault::BusyOnce).is_some() {
        return Response::new(503, "");
    }
    if state.token.is_some() && request.token.as_deref() != state.token {
        return Response::new(401, "");
    }
    if request.path.contains("/old/net/") {
        return Response::new(307, "").with("Location", request.path.replace("/old/", "/me/"));
    }
    let parts: Vec<&str> = request.path.split('/').skip(1).collect();
    match parts[..] {
        ["api", "models", "me", "net", "revision", revision @ ("main" | FIRST | SECOND)]
            if state.fault != Some(Fault::NoApi) =>
        {
            let commit = if revision == "main" { state.main } else { revision };
            Response::new(200, format!(r#"{{"id": "me/net", "sha": "{commit}"}}"#))
        }
        ["me", "net", "resolve", commit @ ("main" | FIRST | SECOND), file] => {
            answer_for_file(state, commit, file, storage).with("X-Repo-Commit", commit)
        }
        _ => Response::new(404, ""),
    }
}

/// As timm publishes it, so that no flag is needed.
fn config(crop_pct: f64) -> String {
    let preprocessing = serde_json::json!({
        "input_size": [3, 8, 8],
        "crop_pct": crop_pct,
        "interpolation": "bicubic",
        "mean": [0.485, 0.456, 0.406],
        "std": [0.229, 0.224, 0.225],
    });
    serde_json::json!({"architecture": "resnet18", "pretrained_cfg": preprocessing}).to_string()
}

fn answer_for_file(state: &State, commit: &str, file: &str, storage: &str) -> Response {
    let etag = |content: &[u8]| format!("\"{:016x}\"", xxh3_64(content));
    match file {
        WEIGHTS => {
            let len = if state.fault == Some(Fault::HugeWeights) { 9 << 30 } else { plain().len() as u64 };
            Response::new(302, "")
                .with("Location", format!("{storage}/weights"))
                .with("X-Linked-Etag", etag(&plain()))
                .with("X-Linked-Size", len)
        }
        "config.json" => {
            let config = config(if commit == FIRST { 0.75 } else { 0.5 });
            Response::new(200, config.as_bytes()).with("ETag", etag(config.as_bytes()))
        }
        _ => Response::new(404, ""),
    }
}

/// A mock hub, and a scratch directory whose commands use it.
struct Hub {
    scratch: Scratch,
    address: String,
    state: Arc<Mutex<State>>,
}

impl Hub {
    fn start() -> Self {
        let state = State { main: FIRST, token: None, fault: None, requests: Vec::new(), storage_saw_token: false };
        let state = Arc::new(Mutex::new(state));
        let storage = listen(state.clone(), answer_as_storage);
        let address = listen(state.clone(), move |state, request| answer_as_hub(state, request, &storage));
        Self { scratch: Scratch::new(), address, state }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    fn weight_downloads(&self) -> usize {
        self.state().requests.iter().filter(|request| *request == "GET /weights").count()
    }

    fn score(&self, model: &str) -> Process {
        self.score_with("", model)
    }

    fn score_with(&self, variables: &str, model: &str) -> Process {
        self.scratch.run(&self.command(variables, model))
    }

    /// `variables` is of the form `NAME=value NAME=value`.
    fn command(&self, variables: &str, model: &str) -> String {
        let inherited = "-u HF_TOKEN -u HF_TOKEN_PATH -u HF_HUB_DISABLE_IMPLICIT_TOKEN -u HF_HUB_OFFLINE \
                         -u HF_HUB_CACHE -u HUGGINGFACE_HUB_CACHE";
        format!(
            "env {inherited} HF_HOME=hf HF_ENDPOINT={} {variables} \
             evaluator --checkpoint hf:{model} --data_dir data --save_predictions",
            self.address
        )
    }

    /// The predictions of a run that succeeds. They depend on the `config.json`.
    #[track_caller]
    fn predictions(&self, variables: &str, model: &str) -> String {
        self.score_with(variables, model).ends(0);
        let predictions = self.scratch.text("predictions.tsv");
        self.scratch.remove("predictions.tsv");
        predictions
    }
}

#[test]
fn a_model_is_downloaded_once() {
    let hub = Hub::start();
    let first = hub.score("me/net").ends(0).says("downloading").output();
    let mut second = hub.score("me/net");
    assert!(second.ends(0).output() == first && !second.log().contains("downloading"));
    assert_eq!(hub.weight_downloads(), 1);
    hub.score("me/other").ends(1).says("check its name");
    hub.score("me/net@nowhere").ends(1).says("check its name");
    hub.score("net").ends(1).says("hf:OWNER/MODEL");
}

#[test]
fn the_cache_is_where_and_how_pythons_client_keeps_it() {
    let hub = Hub::start();
    hub.score("me/net").ends(0);
    assert_eq!(hub.scratch.text(&format!("{CACHED}/refs/main")), FIRST);
    assert_eq!(hub.scratch.bytes(&format!("{CACHED}/snapshots/{FIRST}/{WEIGHTS}")), plain());
    hub.score_with("HF_HUB_CACHE=elsewhere", "me/net").ends(0).says("downloading");
    assert_eq!(hub.scratch.text("elsewhere/models--me--net/refs/main"), FIRST);
    hub.scratch.write("a-file", "");
    hub.score_with("HF_HUB_CACHE=a-file", "me/net").ends(1).says("set HF_HUB_CACHE");
}

#[test]
fn a_moved_main_is_followed_and_a_commit_stays() {
    let hub = Hub::start();
    let before = hub.predictions("", "me/net");
    hub.state().main = SECOND;
    let after = hub.predictions("", "me/net");
    assert_ne!(after, before);
    assert_eq!(hub.predictions("", &format!("me/net@{FIRST}")), before);
    assert_eq!(hub.predictions("HF_HUB_OFFLINE=1", &format!("me/net@{FIRST}")), before);
    assert_eq!(hub.predictions("HF_HUB_OFFLINE=1", "me/net"), after);
    assert_eq!(hub.weight_downloads(), 1);
}

#[test]
fn offline_the_hub_is_never_asked() {
    let hub = Hub::start();
    hub.score_with("HF_HUB_OFFLINE=1", "me/net").ends(1).says("HF_HUB_OFFLINE is set");
    assert!(hub.state().requests.is_empty());
    let online = hub.predictions("HF_HUB_OFFLINE=0", "me/net");
    hub.state().requests.clear();
    assert_eq!(hub.predictions("HF_HUB_OFFLINE=True", "me/net"), online);
    hub.scratch.remove(&format!("{CACHED}/snapshots/{FIRST}/config.json"));
    hub.score_with("HF_HUB_OFFLINE=1", "me/net").ends(3).says("names no preprocessing").says("is unconfirmed");
    // As `AutoModel` caches a model: without its `preprocessor_config.json`.
    hub.scratch.write(&format!("{CACHED}/snapshots/{FIRST}/config.json"), r#"{"model_type": "resnet"}"#);
    hub.score_with("HF_HUB_OFFLINE=1", "me/net").ends(3).says("names no preprocessing").says("is unconfirmed");
    assert!(hub.state().requests.is_empty());
}

#[test]
fn a_cached_model_needs_no_hub() {
    let hub = Hub::start();
    let online = hub.score("me/net").ends(0).output();
    for fault in [Fault::HangsUp, Fault::StaysSilent] {
        hub.state().fault = Some(fault);
        assert_eq!(hub.score("me/net").ends(0).says("using the cached copy").output(), online);
    }
    hub.state().fault = Some(Fault::HangsUp);
    hub.scratch.remove("hf");
    hub.score("me/net").ends(1).says("check the network");
}

#[test]
fn a_benchmark_is_skipped_without_the_hub_but_not_for_a_wrong_name() {
    let hub = Hub::start();
    let verdict = |model: &str| {
        let command = format!(
            "env -u HF_HUB_OFFLINE -u HF_HUB_CACHE HF_HOME=hf HF_ENDPOINT={} trainer --mode benchmark --output_dir out \
             --execution_mode inference --checkpoint hf:{model} --data_dir data --device cpu",
            hub.address
        );
        hub.scratch.run(&command).ends(1).output()
    };
    assert!(verdict("me/other").contains("crashed"));
    hub.state().fault = Some(Fault::HangsUp);
    assert!(verdict("me/net").contains("skipped"));
}

#[test]
fn the_first_releases_cache_is_used_when_the_hub_cannot_be_asked() {
    let hub = Hub::start();
    hub.scratch.write(&format!("cache/models/me/net@main/{WEIGHTS}"), plain());
    hub.scratch.write("cache/models/me/net@main/config.json", config(0.5));
    let own_copy = hub.predictions("HF_HUB_OFFLINE=1", "me/net");
    hub.state().fault = Some(Fault::HangsUp);
    assert_eq!(hub.predictions("", "me/net"), own_copy);
    hub.state().fault = None;
    assert_ne!(hub.predictions("", "me/net"), own_copy);
    // Weights alone, as timm caches them, are the worse copy.
    hub.scratch.remove(&format!("{CACHED}/snapshots/{FIRST}/config.json"));
    assert_eq!(hub.predictions("HF_HUB_OFFLINE=1", "me/net"), own_copy);
}

#[test]
fn a_private_model_takes_the_token_from_the_variable_or_the_file() {
    let hub = Hub::start();
    hub.state().token = Some("made-up");
    hub.score("me/net").ends(1).says("set HF_TOKEN");
    hub.score_with("HF_TOKEN=made-up", "me/net").ends(0).says("downloading");
    hub.scratch.remove("hf");
    hub.scratch.write("hf/token", "made-up\n");
    hub.score("me/net").ends(0).says("downloading");
    assert!(!hub.state().storage_saw_token);
}

#[test]
fn a_renamed_model_is_found_under_its_old_name() {
    let hub = Hub::start();
    assert_eq!(hub.predictions("", "old/net"), hub.predictions("", "me/net"));
}

#[test]
fn an_error_page_or_a_huge_file_is_not_kept() {
    let hub = Hub::start();
    hub.state().fault = Some(Fault::HugeWeights);
    let mut huge = hub.score("me/net");
    assert!(!huge.ends(1).says("over the limit of 8 GiB").log().contains("panic"));
    assert_eq!(hub.weight_downloads(), 0);
    hub.state().fault = Some(Fault::StorageFails);
    hub.score("me/net").ends(1).says("try again");
    hub.state().fault = Some(Fault::StorageSendsAPage);
    hub.score("me/net").ends(1).says("sent 13 bytes");
    hub.state().fault = Some(Fault::BusyOnce);
    hub.score("me/net").ends(0).says("downloading");
}

#[test]
fn an_endpoint_must_be_an_address_that_has_the_api() {
    let hub = Hub::start();
    hub.score_with("HF_ENDPOINT=localhost:1", "me/net").ends(1).says("HF_ENDPOINT is not of the form");
    hub.state().fault = Some(Fault::NoApi);
    hub.score("me/net").ends(1).says("HF_ENDPOINT serves the hub's API");
}

#[test]
fn processes_that_start_together_download_once() {
    let hub = Hub::start();
    let command = hub.command("", "me/net").replace(" --save_predictions", "");
    for mut process in [(); 3].map(|()| hub.scratch.start(&command)) {
        process.ends(0);
    }
    assert_eq!(hub.weight_downloads(), 1);
}
