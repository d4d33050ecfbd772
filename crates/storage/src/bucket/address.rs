//! `s3://BUCKET/PREFIX` and `gs://BUCKET/PREFIX`.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use object_store::path::Path as Key;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Service {
    S3,
    Google,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Address {
    pub service: Service,
    pub bucket: String,
    pub prefix: Key,
}

/// The scheme, and the rest. A single letter is a drive's.
fn split(path: &Path) -> Option<(&str, &str)> {
    let is_scheme = |scheme: &str| scheme.len() > 1 && scheme.chars().all(|c| c.is_ascii_alphanumeric());
    path.to_str()?.split_once("://").filter(|(scheme, _)| is_scheme(scheme))
}

/// Of any scheme, so that one that is not supported is refused rather than made a folder.
pub fn is_url(path: &Path) -> bool {
    split(path).is_some()
}

/// Refuses what is meant for a bucket's address but cannot serve as one, without showing it.
pub fn check_address(path: &Path) -> Result<()> {
    let Some((scheme, rest)) =
        path.to_str().and_then(|text| text.split_once(":/")).filter(|(scheme, _)| Service::of(scheme).is_some())
    else {
        return Ok(());
    };
    // Python's `pathlib` does this to an address.
    let rest = rest
        .strip_prefix('/')
        .with_context(|| format!("a bucket's address has two slashes; write {scheme}://BUCKET/PREFIX"))?;
    ensure!(
        !rest.split('/').next().is_some_and(|host| host.contains([':', '@'])) && !rest.contains('?'),
        "a bucket's address takes no credentials, host or query; set them in the environment"
    );
    Ok(())
}

impl Service {
    fn of(scheme: &str) -> Option<Self> {
        match &*scheme.to_lowercase() {
            "s3" | "s3a" => Some(Self::S3),
            "gs" | "gcs" => Some(Self::Google),
            _ => None,
        }
    }
}

impl Address {
    pub fn parse(path: &Path) -> Result<Self> {
        let (scheme, rest) = split(path).context("not a bucket's address")?;
        let Some(service) = Service::of(scheme) else {
            bail!("{scheme}:// addresses are not supported; give a folder, s3://BUCKET/PREFIX or gs://BUCKET/PREFIX");
        };
        check_address(path)?;
        let mut parts = rest.split('/').filter(|part| !["", "."].contains(part));
        let bucket = parts.next().filter(|name| name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c)));
        let bucket =
            bucket.with_context(|| format!("{} names no bucket; write {scheme}://BUCKET/PREFIX", path.display()))?;
        let prefix = Key::parse(Vec::from_iter(parts).join("/"));
        let prefix =
            prefix.ok().with_context(|| format!("{} has `..` or a control character; remove it", path.display()))?;
        Ok(Self { service, bucket: bucket.to_owned(), prefix })
    }

    pub fn key(&self, name: &str) -> Result<Key> {
        let joined = [self.prefix.as_ref(), name].into_iter().filter(|part| !part.is_empty());
        Key::parse(Vec::from_iter(joined).join("/"))
            .with_context(|| format!("{} is not a possible key", self.locate(name)))
    }

    pub fn locate(&self, name: &str) -> String {
        let parts = [&self.bucket, self.prefix.as_ref(), name].into_iter().filter(|part| !part.is_empty());
        format!("{}://{}", if self.service == Service::S3 { "s3" } else { "gs" }, Vec::from_iter(parts).join("/"))
    }
}

#[cfg(test)]
mod tests {
    use dawnwatch_testing::{damaged, seeded};
    use proptest::prelude::*;

    use super::*;

    fn parse(text: &str) -> Result<Address> {
        Address::parse(Path::new(text))
    }

    #[test]
    fn every_spelling_gives_the_same_place() {
        for text in ["s3://b/runs/é 1", "S3://b/runs/é 1/", "s3a://b//runs/./é 1"] {
            assert_eq!(parse(text).unwrap().locate("START"), "s3://b/runs/é 1/START");
        }
        assert_eq!(parse("gs://b").unwrap().key("eval/scores").unwrap().as_ref(), "eval/scores");
    }

    #[test]
    fn refusals_show_no_secret() {
        for text in [
            "s3://key:hush@b/run",
            "s3://key:hu/sh@b",
            "gs://b/run?token=hush",
            "https://key:hush@b",
            "s3://",
            "s3://b/../c",
        ] {
            assert!(!format!("{:#}", parse(text).unwrap_err()).contains("hu"), "{text}");
        }
    }

    proptest! {
        #![proptest_config(seeded(500))]

        #[test]
        fn a_damaged_address_is_refused_or_stays_itself(bytes in damaged(b"s3://bucket/runs/first".into())) {
            if let Ok(address) = parse(&String::from_utf8_lossy(&bytes)) {
                prop_assert_eq!(parse(&address.locate("")).unwrap(), address);
            }
        }
    }
}
