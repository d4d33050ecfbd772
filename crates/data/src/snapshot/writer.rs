//! Writing a snapshot as its images arrive. Each process of a training gives a part.

use std::fs::{self, File};
use std::io::{BufWriter, Write};

use anyhow::{Context, Result, ensure};
use dawnwatch_core::config::InputShape;
use dawnwatch_core::run::validation_set::ValidationSet;
use dawnwatch_core::run::versioned;
use dawnwatch_metrics::Label;
use xxhash_rust::xxh3::Xxh3;

use super::codes::Encoder;
use super::index::{INDEX, Index, Location, MAX_VALUES, checksum, pixels_name, values_name};
use super::reader::Snapshot;
use super::store::{Draft, SNAPSHOTS, Store};

/// How much is written between two looks at the room that is left.
const BYTES_PER_CHECK: u64 = 64 << 20;

pub struct Part {
    store: Store,
    draft: Draft,
    shape: InputShape,
    file: BufWriter<File>,
    encoder: Encoder,
    bytes: Vec<u8>,
    images: Vec<Location>,
    written: u64,
    /// How much may be written before the next check.
    allowed: u64,
}

/// An image of a snapshot: its part, and its place in that.
pub type Member = (usize, usize);

impl Part {
    pub fn new(store: &Store, shape: InputShape) -> Result<Self> {
        ensure!((1..=MAX_VALUES).contains(&shape.len()), "an image may have at most {MAX_VALUES} values");
        let draft = store.draft(SNAPSHOTS)?;
        Ok(Self {
            store: store.clone(),
            file: BufWriter::with_capacity(1 << 20, File::create(draft.path().join(pixels_name(0)))?),
            draft,
            shape,
            encoder: Encoder::new(shape.channels),
            bytes: Vec::new(),
            images: Vec::new(),
            written: 0,
            allowed: 0,
        })
    }

    pub fn shape(&self) -> InputShape {
        self.shape
    }

    pub fn len(&self) -> usize {
        self.images.len()
    }

    /// `planes` are one image's values, channel by channel.
    pub fn add(&mut self, planes: &[f32]) -> Result<()> {
        ensure!(planes.len() == self.shape.len(), "the images have different sizes");
        self.encoder.encode(planes, &mut self.bytes);
        let len = self.bytes.len() as u64;
        if self.written + len > self.allowed {
            let more = len.max(BYTES_PER_CHECK.min(self.written));
            self.file.flush()?;
            self.store.ensure_room(more)?;
            self.allowed = self.written + more;
        }
        self.file.write_all(&self.bytes).with_context(|| format!("cannot write in {}", self.store.cache.display()))?;
        let value_bytes = self.bytes.len() / planes.len();
        self.images.push(Location { part: 0, offset: self.written, value_bytes, checksum: checksum(planes) });
        self.written += len;
        Ok(())
    }

    /// Makes one snapshot of these members, in this order, and returns its id.
    pub fn join(parts: Vec<Self>, members: &[Member], labels: &[Label], names: Option<&[String]>) -> Result<String> {
        let first = parts.first().context("there are no images")?;
        let (store, shape) = (first.store.clone(), first.shape);
        ensure!(parts.iter().all(|part| part.shape == shape), "the images have different sizes");
        let locate = |&(part, place): &Member| Some(Location { part, ..*parts.get(part)?.images.get(place)? });
        let index = Index {
            channels: shape.channels,
            size: shape.size,
            parts: parts.iter().map(|part| part.encoder.lists.iter().map(Vec::len).collect()).collect(),
            labels: labels.to_vec(),
            names: names.map(<[String]>::to_vec),
            images: members.iter().map(locate).collect::<Option<_>>().context("some images did not arrive")?,
        };
        ensure!(index.is_sound(), "its images and labels are not as many");

        let draft = store.draft(SNAPSHOTS)?;
        for (number, mut part) in parts.into_iter().enumerate() {
            part.file.flush()?;
            fs::rename(part.draft.path().join(pixels_name(0)), draft.path().join(pixels_name(number)))?;
            fs::write(draft.path().join(values_name(number)), bytemuck::cast_slice(&part.encoder.lists.concat()))?;
        }
        fs::write(draft.path().join(INDEX), serde_json::to_vec(&versioned(&index))?)?;
        let id = id_of(&index);
        draft.publish(&store.cache.join(SNAPSHOTS).join(&id), |folder| Snapshot::open(folder).is_ok())?;
        Ok(id)
    }
}

/// It does not depend on how the images were divided, or in what order they arrived.
fn id_of(index: &Index) -> String {
    let mut hash = Xxh3::new();
    hash.update(format!("{:?}", index.shape().dims()).as_bytes());
    hash.update(ValidationSet::id_of(&index.labels, index.names.as_deref()).as_bytes());
    for image in &index.images {
        hash.update(&image.checksum.to_le_bytes());
    }
    format!("{:032x}", hash.digest128())
}

/// Paths as names that stay the same when the data moves.
pub fn without_common_folder(mut paths: Vec<String>) -> Vec<String> {
    let mut common = paths.first().map_or("", String::as_str);
    for path in &paths {
        while !(common.is_empty() || (common.ends_with(['/', '\\']) && path.starts_with(common))) {
            let parent = common.strip_suffix(['/', '\\']).unwrap_or(common).rfind(['/', '\\']);
            common = &common[..parent.map_or(0, |end| end + 1)];
        }
    }
    let len = common.len();
    paths.iter_mut().for_each(|path| path.replace_range(..len, ""));
    paths
}
