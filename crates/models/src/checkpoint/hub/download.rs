//! Bringing a model's files in the shared cache up to date.

use std::fs::File;
use std::io::{Read, Write};
use std::path::PathBuf;
use std::sync::Once;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use dawnwatch_core::progress::OnDownload;
use serde_json::Value;
use ureq::http::Method;

use super::client::{Client, LINKED_ETAG, header, unreachable};
use super::model::{HubModel, is_plain_name, unwritable_cache};
use crate::checkpoint::files::MAX_BYTES;
use crate::checkpoint::location::WEIGHTS_IN_A_FOLDER;
use crate::checkpoint::sidecar::{CONFIG, PREPROCESSOR, PROCESSOR};

/// The snapshot of the commit that the model's revision stands for. Fails if nothing arrives for `timeout`.
pub fn download(model: &HubModel, timeout: Duration, progress: OnDownload) -> Result<PathBuf> {
    let client = Client::new(timeout)?;
    // The revision is resolved once, so that all the files come from one commit.
    let commit = resolve(&client, model)?;
    let download = Download { client, model, commit: &commit, progress, announcement: Once::new() };
    download.weights()?;
    download.if_present(CONFIG)?;
    download.if_present(PREPROCESSOR)?;
    download.if_present(PROCESSOR)?;
    model.record_commit(&commit).with_context(unwritable_cache)?;
    Ok(model.snapshot(&commit))
}

fn resolve(client: &Client, HubModel { owner, name, revision }: &HubModel) -> Result<String> {
    let info = client.request(Method::GET, &format!("api/models/{owner}/{name}/revision/{revision}"))?;
    let mut info = info.context(
        "the hub has no such model or revision; check its name, and that any HF_ENDPOINT serves the hub's API",
    )?;
    let info: Value = serde_json::from_slice(&info.body_mut().read_to_vec().map_err(unreachable)?).unwrap_or_default();
    let commit = info["sha"].as_str().filter(|commit| is_plain_name(commit));
    Ok(commit.context("the hub names no commit; check HF_ENDPOINT")?.to_owned())
}

struct Download<'a> {
    client: Client,
    model: &'a HubModel,
    commit: &'a str,
    progress: OnDownload<'a>,
    announcement: Once,
}

impl Download<'_> {
    fn weights(&self) -> Result<()> {
        for file in WEIGHTS_IN_A_FOLDER {
            if self.if_present(file)? {
                return Ok(());
            }
        }
        bail!("it has no {}; check its name", WEIGHTS_IN_A_FOLDER.join(" or "))
    }

    fn path(&self, file: &str) -> String {
        format!("{}/{}/resolve/{}/{file}", self.model.owner, self.model.name, self.commit)
    }

    /// Returns whether the model has such a file.
    fn if_present(&self, file: &str) -> Result<bool> {
        if self.model.snapshot(self.commit).join(file).is_file() {
            return Ok(true);
        }
        let Some(head) = self.client.request(Method::HEAD, &self.path(file))? else { return Ok(false) };
        let etag = header(&head, LINKED_ETAG).or(header(&head, "etag"));
        let etag = etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"')).filter(|etag| is_plain_name(etag));
        let etag = etag.with_context(|| format!("the hub gives no ETag for {file}; check HF_ENDPOINT"))?;
        let len = header(&head, "x-linked-size").and_then(|len| len.parse().ok());
        check_len(file, len)?;
        self.model.store(self.commit, file, etag, |target| self.receive(file, len, target))?;
        Ok(true)
    }

    fn receive(&self, file: &str, linked_len: Option<u64>, target: &mut File) -> Result<()> {
        self.announcement.call_once(|| log::info!("downloading {}", self.model));
        let response = self.client.request(Method::GET, &self.path(file))?;
        let body = response.with_context(|| format!("the hub does not send {file}; try again"))?.into_body();
        let len = linked_len.or(body.content_length());
        let mut body = body.into_reader();
        let mut buffer = vec![0; 1 << 16];
        let mut received = 0;
        loop {
            check_len(file, len.max(Some(received)))?;
            (self.progress)(file, received, len);
            let count = body.read(&mut buffer).map_err(unreachable)?;
            if count == 0 {
                break;
            }
            target.write_all(&buffer[..count]).with_context(unwritable_cache)?;
            received += count as u64;
        }
        let len = len.unwrap_or(received);
        ensure!(received == len, "the hub sent {received} bytes for {file}, which has {len}; try again");
        Ok(())
    }
}

fn check_len(file: &str, len: Option<u64>) -> Result<()> {
    ensure!(len <= Some(MAX_BYTES), "its {file} is over the limit of {} GiB", MAX_BYTES >> 30);
    Ok(())
}
