//! Bringing a model's files in the shared cache up to date, through `hf-hub`.
//!
//! That crate has no timeouts, and reports progress on threads of its own. So it runs on another thread,
//! which the caller follows through a channel and can give up on.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{Sender, channel};
use std::time::Duration;
use std::{env, fs, thread};

use anyhow::{Context, Error, Result, anyhow, bail};
use dawnwatch_core::progress::OnDownload;
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFError, HFRepositorySync, RepoTypeModel};

use super::model::{HubModel, is_plain_name};
use crate::checkpoint::sidecar::{CONFIG, PREPROCESSOR};
use crate::checkpoint::{MAX_BYTES, WEIGHTS_IN_A_FOLDER};

/// The hub could not be asked. The model itself may be in order.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unreachable(pub String);

enum Message {
    Progress { file: &'static str, received: u64, total: u64 },
    Finished(Result<PathBuf>),
}

/// The snapshot of the commit that the model's revision stands for. Fails if nothing arrives for `timeout`.
pub fn download(model: &HubModel, timeout: Duration, progress: OnDownload) -> Result<PathBuf> {
    let (sender, receiver) = channel();
    let wanted = model.clone();
    thread::spawn(move || {
        let result = download_snapshot(&wanted, &sender);
        let _caller_may_have_given_up = sender.send(Message::Finished(result));
    });
    let mut is_announced = false;
    loop {
        match receiver.recv_timeout(timeout) {
            Ok(Message::Progress { file, received, total }) => {
                if !is_announced {
                    log::info!("downloading {model}");
                    is_announced = true;
                }
                progress(file, received, (total > 0).then_some(total));
            }
            Ok(Message::Finished(result)) => return result,
            Err(_) => bail!(Unreachable(format!(
                "the hub has sent nothing for {} s; check the network and HF_ENDPOINT",
                timeout.as_secs()
            ))),
        }
    }
}

fn download_snapshot(model: &HubModel, sender: &Sender<Message>) -> Result<PathBuf> {
    let mut client = HFClient::builder().retry_max_attempts(2);
    let has_endpoint = env::var_os("HF_ENDPOINT").is_some_and(|endpoint| !endpoint.is_empty());
    if !has_endpoint {
        client = client.endpoint("https://huggingface.co");
    }
    let repository = client.build_sync().map_err(explain)?.model(&model.owner, &model.name);
    // The revision is resolved once, so that all the files come from one commit.
    let info = match repository.info().revision(&model.revision).send() {
        Err(error) if has_endpoint && may_lack_api(&error) => return copy_from_file_server(model, repository, sender),
        info => info.map_err(explain)?,
    };
    let commit =
        info.sha.filter(|commit| is_plain_name(commit)).context("the hub names no commit; check HF_ENDPOINT")?;

    ModelFiles { repository, revision: &commit, folder: None, sender }.download_all()?;
    model.record_commit(&commit).with_context(unwritable_cache)?;
    Ok(model.snapshot(&commit))
}

/// File servers differ in how they answer for a path that they do not have.
fn may_lack_api(error: &HFError) -> bool {
    use HFError::{AuthRequired, Forbidden, Json, RepoNotFound, RevisionNotFound};

    matches!(error, RepoNotFound { .. } | RevisionNotFound { .. } | AuthRequired { .. } | Forbidden { .. } | Json(_))
}

/// `HF_ENDPOINT` may be a plain file server, with `OWNER/MODEL/resolve/REVISION/FILE` and no API. It names no
/// commits, so its files are copied once and never refreshed.
fn copy_from_file_server(
    model: &HubModel,
    repository: HFRepositorySync<RepoTypeModel>,
    sender: &Sender<Message>,
) -> Result<PathBuf> {
    let folder = model.plain_copy()?;
    if folder.is_dir() {
        return Ok(folder);
    }
    let unwritable = || format!("cannot write to {}; set DAWNWATCH_CACHE to another folder", folder.display());
    let parent = folder.parent().with_context(unwritable)?;
    fs::create_dir_all(parent).with_context(unwritable)?;
    let staging = tempfile::tempdir_in(parent).with_context(unwritable)?;
    ModelFiles { repository, revision: &model.revision, folder: Some(staging.path()), sender }.download_all()?;
    // The folder exists if another process has finished the same download first.
    if let Err(error) = fs::rename(staging.path(), &folder)
        && !folder.is_dir()
    {
        return Err(error).with_context(unwritable);
    }
    Ok(folder)
}

struct ModelFiles<'a> {
    repository: HFRepositorySync<RepoTypeModel>,
    revision: &'a str,
    /// Where they go. `None` is the shared cache.
    folder: Option<&'a Path>,
    sender: &'a Sender<Message>,
}

impl ModelFiles<'_> {
    fn download_all(&self) -> Result<()> {
        self.download_weights()?;
        self.download_if_present(CONFIG)?;
        self.download_if_present(PREPROCESSOR)?;
        Ok(())
    }

    fn download_weights(&self) -> Result<()> {
        for file in WEIGHTS_IN_A_FOLDER {
            if self.download_if_present(file)?.is_some() {
                return Ok(());
            }
        }
        bail!("it has no {}; check its name", WEIGHTS_IN_A_FOLDER.join(" or "))
    }

    /// The file's path in the cache, or `None` if the model has no such file.
    fn download_if_present(&self, file: &'static str) -> Result<Option<PathBuf>> {
        let monitor = Arc::new(FileMonitor { file, announced_len: AtomicU64::new(0), sender: self.sender.clone() });
        let path = loop {
            let request = self.repository.download_file().filename(file).revision(self.revision);
            let request = request.maybe_local_dir(self.folder.map(Path::to_owned));
            match request.progress(monitor.clone()).send() {
                Ok(path) => break path,
                Err(HFError::EntryNotFound { .. }) => return Ok(None),
                // Another process, such as another rank, is downloading the same file.
                Err(HFError::CacheLockTimeout { .. }) => continue,
                Err(error) => return Err(explain(error)),
            }
        };
        // `hf-hub` stores whatever body it is sent, even an error page, which must not stay in the cache.
        let announced = monitor.announced_len.load(Ordering::Relaxed);
        let stored = fs::metadata(&path)?.len();
        // After a redirect, the length that was announced may be that of the redirect's own short page.
        if stored < announced {
            fs::remove_file(fs::canonicalize(&path)?)?;
            bail!("the hub sent {stored} bytes for {file}, which has {announced}; try again");
        }
        Ok(Some(path))
    }
}

/// Passes one file's progress to the caller, and enforces the size limit.
struct FileMonitor {
    file: &'static str,
    /// Zero if the file was cached already, or the hub gives no length.
    announced_len: AtomicU64,
    sender: Sender<Message>,
}

impl ProgressHandler for FileMonitor {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else { return };
        let received = match event {
            DownloadEvent::Start { total_bytes, .. } => {
                self.announced_len.store(*total_bytes, Ordering::Relaxed);
                0
            }
            DownloadEvent::Progress { files } => files.iter().map(|file| file.bytes_completed).sum(),
            DownloadEvent::AggregateProgress { bytes_completed, .. } => *bytes_completed,
            DownloadEvent::Complete => return,
        };
        let total = self.announced_len.load(Ordering::Relaxed);
        if total.max(received) > MAX_BYTES {
            let error = anyhow!("its {} is over the limit of {} GiB", self.file, MAX_BYTES >> 30);
            let _caller_may_have_given_up = self.sender.send(Message::Finished(Err(error)));
            cancel_download();
        }
        if self.sender.send(Message::Progress { file: self.file, received, total }).is_err() {
            cancel_download();
        }
    }
}

/// A handler cannot return an error, so unwinding is the only way to stop a download. Unlike a panic, it prints nothing.
fn cancel_download() -> ! {
    std::panic::resume_unwind(Box::new(()))
}

/// Adds the remedy.
fn explain(error: HFError) -> Error {
    match error {
        HFError::AuthRequired { .. } | HFError::Forbidden { .. } => {
            anyhow!("it does not exist, or is private; check its name, or set HF_TOKEN")
        }
        HFError::RepoNotFound { .. } | HFError::RevisionNotFound { .. } => {
            anyhow!("the hub has no such model or revision; check its name")
        }
        HFError::Io(error) => Error::new(error).context(unwritable_cache()),
        // Its own message would repeat that of its source.
        HFError::Request { source, .. } => Error::new(source).context(Unreachable(REQUEST_FAILED.into())),
        other => Error::new(other).context(REQUEST_FAILED),
    }
}

const REQUEST_FAILED: &str = "the request failed (try again, or check the network and HF_ENDPOINT)";

fn unwritable_cache() -> String {
    format!("cannot write to {}; set HF_HUB_CACHE to another folder", hf_hub::resolve_cache_dir().display())
}
