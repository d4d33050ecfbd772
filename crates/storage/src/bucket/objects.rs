//! Reading and writing one object. Each function is one attempt, and is safe to repeat.

use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::path::Path as Key;
use object_store::{
    Attribute, Attributes, Error, GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt, PutMode, PutMultipartOptions,
    PutOptions, Result, UpdateVersion,
};

use super::errors::{is_past_the_end, status, unless_absent};

/// S3 takes parts of 5 MiB or more, and 10,000 of them.
const PART: usize = 8 << 20;
const PARTS_AT_ONCE: usize = 4;
/// Conditional writes that fail although the content is as expected, before the store is taken to lack them.
const SWAP_ATTEMPTS: usize = 8;

/// The type lets a browser show the page, rather than save it. Without `Cache-Control`, Google serves a public object
/// from its caches for up to an hour after it has been replaced.
fn attributes(key: &Key) -> Attributes {
    let kind = match key.extension() {
        Some("html") => "text/html; charset=utf-8",
        Some("tsv") => "text/tab-separated-values; charset=utf-8",
        Some("json") => "application/json",
        _ => "application/octet-stream",
    };
    [(Attribute::ContentType, kind), (Attribute::CacheControl, "no-cache")].into_iter().collect()
}

/// Up to `len` bytes from `offset`, all of one version, and the object's description.
pub async fn read(store: &dyn ObjectStore, key: &Key, offset: u64, len: u64) -> Result<Option<(Vec<u8>, ObjectMeta)>> {
    let part = |start: u64, end: u64, if_match| {
        store.get_opts(
            key,
            GetOptions { range: Some((start..end.min(start + PART as u64)).into()), if_match, ..GetOptions::default() },
        )
    };
    let end = offset.saturating_add(len);
    let first = match unless_absent(part(offset, end.max(offset + 1), None).await) {
        Ok(Some(first)) => first,
        Ok(None) => return Ok(None),
        // Stores refuse a range that begins at the end, and so any range of an empty object.
        Err(error) if is_past_the_end(&error) => {
            return match unless_absent(store.head(key).await)? {
                Some(meta) if meta.size > offset && (offset == 0 || status(&error).is_none()) => Err(error),
                // What has been added since is for the next read.
                meta => Ok(meta.map(|meta| (Vec::new(), meta))),
            };
        }
        Err(error) => return Err(error),
    };
    let meta = first.meta.clone();
    let next = first.range.end;
    let end = end.min(meta.size);
    let mut bytes = Vec::with_capacity(end.saturating_sub(offset) as usize);
    bytes.extend_from_slice(&first.bytes().await?);
    let fetch = async |start| part(start, end, meta.e_tag.clone()).await?.bytes().await;
    let mut parts = stream::iter((next..end).step_by(PART)).map(fetch).buffered(PARTS_AT_ONCE);
    while let Some(part) = parts.try_next().await? {
        bytes.extend_from_slice(&part);
    }
    drop(parts);
    bytes.truncate(end.saturating_sub(offset) as usize);
    Ok(Some((bytes, meta)))
}

/// Readers see the old object until the last part is in.
pub async fn write(store: &dyn ObjectStore, key: &Key, bytes: &[u8]) -> Result<()> {
    if bytes.len() <= PART {
        store.put_opts(key, bytes.to_vec().into(), attributes(key).into()).await?;
        return Ok(());
    }
    let mut upload = store.put_multipart_opts(key, PutMultipartOptions::from(attributes(key))).await?;
    let parts = stream::iter(bytes.chunks(PART)).map(|part| upload.put_part(part.to_vec().into()));
    let sent = parts.buffer_unordered(PARTS_AT_ONCE).try_collect::<()>().await;
    let completed = match sent {
        Ok(()) => upload.complete().await,
        Err(error) => Err(error),
    };
    if let Err(error) = completed {
        let _left_to_the_buckets_lifecycle_rule = upload.abort().await;
        return Err(error);
    }
    Ok(())
}

pub async fn swap(store: &dyn ObjectStore, key: &Key, old: Option<&[u8]>, new: &[u8]) -> Result<bool> {
    let len = new.len().max(old.map_or(0, <[u8]>::len)) as u64 + 1;
    for _ in 0..SWAP_ATTEMPTS {
        // This also finds a write of ours whose answer was lost.
        let (found, meta) = read(store, key, 0, len).await?.unzip();
        if found.as_deref() != old {
            return Ok(found.as_deref() == Some(new));
        }
        let mode = meta.map_or(PutMode::Create, |meta| {
            PutMode::Update(UpdateVersion { e_tag: meta.e_tag, version: meta.version })
        });
        match store.put_opts(key, new.to_vec().into(), PutOptions { mode, ..attributes(key).into() }).await {
            Err(Error::Precondition { .. } | Error::AlreadyExists { .. }) => {}
            written => return written.map(|_| true),
        }
    }
    Err(Error::NotSupported { source: "conditional writes fail although their condition holds".into() })
}
