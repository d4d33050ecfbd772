//! A scratch directory with a tiny data set, and ways to run the binaries in it.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rand::{RngExt, SeedableRng};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::{NamedTempFile, TempDir};

pub const HEADER: &str = "epoch\thours\ttop1Accuracy\ttop5Accuracy\n";
/// Three epochs of six steps: two at 8 pixels and one at 12.
pub const TRAIN: &str = "trainer --data_dir data --model_dir run --train_batch_size 8 --phases 0:8,2:12 --train_epochs 3 \
                         --lr_schedule 1:1 --device cpu --threads 2";
pub const EVALUATE: &str = "evaluator --model_dir run --device cpu --settle_secs 0.3";
/// With a size, it leaves nothing to be assumed of how another trainer prepares its images.
pub const PREPROCESSING: &str = "--crop_pct 1 --interpolation bilinear --mean 0.5 --std 0.5";
/// Longer than any test waits.
pub const ENDLESS: &str = "--train_epochs 100000 --save_checkpoints_steps 100000";
/// Over shared memory, so that no network is touched.
#[cfg(feature = "mpi")]
pub const MPIRUN: &str = "mpirun --allow-run-as-root --oversubscribe --bind-to none --mca btl self,vader \
                          --mca oob_tcp_if_include lo --mca mpi_yield_when_idle 1";
/// Only reached by a test that fails.
const PATIENCE: Duration = Duration::from_secs(if cfg!(feature = "wgpu") { 1200 } else { 240 });

pub struct Scratch(TempDir);

/// A noisy picture whose colour tells its class.
pub fn picture(class: usize, seed: u64) -> image::RgbImage {
    let mut random = rand_pcg::Pcg64Mcg::seed_from_u64(seed);
    image::RgbImage::from_fn(12, 12, |_, _| {
        [0, 1, 2].map(|channel| random.random_range(0..200) + if channel == class { 55 } else { 0 }).into()
    })
}

impl Scratch {
    pub fn empty() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// With `data/`: three classes, each with 16 training and 7 validation images.
    pub fn new() -> Self {
        let scratch = Self::empty();
        for (class, name) in ["ant", "bee", "cat"].into_iter().enumerate() {
            for index in 0..23 {
                let folder = scratch.path(&format!("data/{}/{name}", if index < 16 { "train" } else { "val" }));
                fs::create_dir_all(&folder).unwrap();
                picture(class, 100 * class as u64 + index).save(folder.join(format!("{index}.png"))).unwrap();
            }
        }
        scratch
    }

    /// With a finished `run/` too, not yet scored.
    pub fn trained() -> Self {
        let scratch = Self::new();
        scratch.run(TRAIN).ends(0);
        scratch
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn has(&self, name: &str) -> bool {
        self.path(name).exists()
    }

    pub fn bytes(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    pub fn text(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    pub fn json(&self, name: &str) -> Value {
        serde_json::from_slice(&self.bytes(name)).unwrap()
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    pub fn rename(&self, from: &str, to: &str) {
        fs::rename(self.path(from), self.path(to)).unwrap();
    }

    pub fn remove(&self, name: &str) {
        fs::remove_file(self.path(name)).or_else(|_| fs::remove_dir_all(self.path(name))).unwrap();
    }

    /// The names in a folder that contain `part`, sorted.
    pub fn names(&self, folder: &str, part: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(folder)).into_iter().flatten();
        let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.retain(|name| name.contains(part));
        names.sort();
        names
    }

    pub fn steps(&self, run: &str) -> Vec<u64> {
        let step = |name: String| name.strip_prefix("model.ckpt-")?.strip_suffix(".safetensors")?.parse().ok();
        let mut steps: Vec<u64> = self.names(run, "").into_iter().filter_map(step).collect();
        steps.sort();
        steps
    }

    pub fn score(&self, step: u64) -> Value {
        self.json(&format!("run/eval/scores/{step}.json"))
    }

    pub fn wait_for_status(&self, step: u64, status: &str) {
        let is_so = || self.has(&format!("run/eval/scores/{step}.json")) && self.score(step)["status"] == status;
        wait_until(&format!("step {step} is {status}"), is_so);
    }

    /// One column of a results file.
    pub fn column(&self, table: &str, index: usize) -> Vec<String> {
        self.text(table).lines().skip(1).map(|row| row.split('\t').nth(index).unwrap_or_default().to_owned()).collect()
    }

    pub fn epochs(&self) -> Vec<String> {
        self.column("run/results.tsv", 0)
    }

    /// A results file without its hours, which no two runs share.
    pub fn accuracies(&self, table: &str) -> [Vec<String>; 3] {
        [0, 2, 3].map(|index| self.column(table, index))
    }

    /// Each tensor's bytes.
    pub fn weights(&self, run: &str, step: u64) -> BTreeMap<String, Vec<u8>> {
        self.tensors(&format!("{run}/model.ckpt-{step}.safetensors"))
    }

    pub fn tensors(&self, name: &str) -> BTreeMap<String, Vec<u8>> {
        let bytes = self.bytes(name);
        let tensors = safetensors::SafeTensors::deserialize(&bytes).unwrap().tensors();
        tensors.into_iter().map(|(name, view)| (name, view.data().to_vec())).collect()
    }

    /// `line` is split as a shell would, and `trainer` and `evaluator` are ours.
    pub fn start(&self, line: &str) -> Process {
        let words = shlex::split(line).unwrap();
        let binaries = Path::new(env!("CARGO_BIN_EXE_trainer")).parent().unwrap();
        let path = format!("{}:{}", binaries.display(), std::env::var("PATH").unwrap_or_default());
        let [output, log] = [(); 2].map(|()| NamedTempFile::new().unwrap());
        let mut command = Command::new(&words[0]);
        command
            .args(&words[1..])
            .current_dir(self.0.path())
            .env("PATH", path)
            .env("DAWNWATCH_CACHE", self.path("cache"))
            .env("HF_HOME", self.path("hf"))
            .env_remove("HF_HUB_OFFLINE");
        let to = |file: &NamedTempFile| File::create(file).unwrap();
        let child = command.stdin(Stdio::null()).stdout(to(&output)).stderr(to(&log)).spawn().unwrap();
        Process { child, output, log }
    }

    pub fn run(&self, line: &str) -> Process {
        let mut process = self.start(line);
        process.wait();
        process
    }
}

/// Killed when dropped.
pub struct Process {
    child: Child,
    output: NamedTempFile,
    log: NamedTempFile,
}

impl Process {
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn output(&self) -> String {
        fs::read_to_string(&self.output).unwrap()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap()).into_owned()
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    pub fn signal(&self, signal: Signal) {
        send(self.id(), signal);
    }

    /// The exit status; `None` if a signal ended it.
    pub fn wait(&mut self) -> Option<i32> {
        wait_until("the process ends", || !self.is_running());
        self.child.wait().unwrap().code()
    }

    #[track_caller]
    pub fn ends(&mut self, status: i32) -> &mut Self {
        assert_eq!(self.wait(), Some(status), "{}", self.log());
        self
    }

    /// Waits until the log has `words`.
    #[track_caller]
    pub fn says(&mut self, words: &str) -> &mut Self {
        wait_until(words, || !self.is_running() || self.log().contains(words));
        assert!(self.log().contains(words), "`{words}` is not in:\n{}", self.log());
        self
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ended_already = self.child.kill().and_then(|()| self.child.wait());
    }
}

pub fn send(id: u32, signal: Signal) {
    kill_process(Pid::from_raw(id as i32).unwrap(), signal).unwrap();
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

pub fn checkpoint(step: u64) -> String {
    format!("run/model.ckpt-{step}.safetensors")
}

/// Serves these paths on the loopback interface, and returns its address.
pub fn serve(files: Vec<(&'static str, Vec<u8>)>) -> String {
    let server = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", server.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut stream in server.incoming().flatten() {
            let request: Vec<_> =
                BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
            let file = files.iter().find(|(path, _)| request[0].split(' ').nth(1) == Some(path));
            let (status, body) = file.map_or(("404 Not Found", &[][..]), |(_, body)| ("200 OK", body));
            write!(stream, "HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {}\r\n\r\n", body.len()).unwrap();
            stream.write_all(body).unwrap();
        }
    });
    address
}
