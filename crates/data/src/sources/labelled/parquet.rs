//! Parquet shards as Hugging Face's `datasets` writes them: a column of images, and a column of labels.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use dawnwatch_core::config::json;
use parquet::basic::{Compression, ConvertedType, Type as PhysicalType};
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field;
use parquet::record::reader::RowIter;
use parquet::schema::types::{Type, TypePtr};
use serde_json::Value;

use super::collection::{Collection, Container, Location, NoLabels};
use super::one_hot;
use super::titles::{could_be_labels, label_rank, name_rank};
use crate::classes::canonical;
use crate::decode::MAX_FILE_BYTES;
use crate::files::{lower_name, warn_of_missing_shards};
use crate::unpacked::Unpacked;

/// How many images are decompressed at a time.
const BATCH_ROWS: usize = 16;
const DAMAGED: &str = "it is damaged or cut short; copy it again";

type Reader = SerializedFileReader<File>;

/// A file that cannot be opened counts, so that it is reported rather than left out.
pub fn is_shard(path: &Path) -> bool {
    let has_images = || Ok(columns(&open(path)?).iter().any(|column| is_image_column(column)));
    lower_name(path).ends_with(".parquet") && without_panic(has_images).unwrap_or(true)
}

pub fn read(shards: &[PathBuf]) -> Result<Collection> {
    warn_of_missing_shards(shards);
    let mut collection = Collection::new(&shards[0]);
    for path in shards {
        match without_panic(|| read_shard(path, &mut collection)) {
            Err(error) if error.is::<NoLabels>() && collection.items.is_empty() => return Err(error),
            result => result.map_err(|error| anyhow!("cannot use {}: {error:#}", path.display()))?,
        }
    }
    collection.checked()
}

/// The library panics on some damaged files.
fn without_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    dawnwatch_core::panics::catch_quietly(work).unwrap_or_else(|| Err(anyhow!(DAMAGED)))
}

fn open(path: &Path) -> Result<Reader> {
    Reader::new(File::open(path)?).context(DAMAGED)
}

fn columns(reader: &Reader) -> &[TypePtr] {
    reader.metadata().file_metadata().schema().get_fields()
}

/// `datasets` stores an image as `bytes` and `path`. Other tools store only the bytes.
fn is_image_column(column: &Type) -> bool {
    if column.is_group() {
        return column.get_fields().iter().any(|field| field.name() == "bytes");
    }
    let is_text = column.get_basic_info().logical_type_ref().is_some();
    column.get_physical_type() == PhysicalType::BYTE_ARRAY && !is_text
}

/// What `datasets` says of each column.
fn features(reader: &Reader) -> Result<Value> {
    let pairs = reader.metadata().file_metadata().key_value_metadata();
    let pair = pairs.into_iter().flatten().find(|pair| pair.key == "huggingface");
    let Some(text) = pair.and_then(|pair| pair.value.as_ref()) else { return Ok(Value::Null) };
    Ok(json::parse(text).context("cannot read its `huggingface` metadata")?["info"]["features"].take())
}

/// That of a column's values, or of the items of its lists.
fn feature<'a>(features: &'a Value, column: &Type) -> &'a Value {
    let feature = &features[column.name()];
    feature.get("feature").or(feature.get(0)).unwrap_or(feature)
}

fn is_list(column: &Type) -> bool {
    column.get_basic_info().converted_type() == ConvertedType::LIST
}

/// The column of images, and then the column of labels or one for each class.
fn choose_columns(reader: &Reader, features: &Value, path: &Path) -> Result<Vec<TypePtr>> {
    let columns = columns(reader);
    let images = columns.iter().filter(|column| is_image_column(column));
    let image = images.min_by_key(|column| (!["image", "img"].contains(&column.name()), !column.is_group()));
    let image = image.context("it has no column of images")?;
    let is_class_label = |column: &TypePtr| feature(features, column)["_type"] == "ClassLabel";
    let plain = || columns.iter().filter(|column| column.is_primitive() && !is_image_column(column));
    let labels = plain().filter(|column| is_class_label(column) || label_rank(column.name()).is_some());
    let label = labels.min_by_key(|column| (!is_class_label(column), label_rank(column.name()).unwrap_or(usize::MAX)));
    if let Some(label) = label {
        return Ok(vec![image.clone(), label.clone()]);
    }
    let lists = || columns.iter().filter(|column| is_list(column));
    let titled = lists().filter(|column| is_class_label(column) || label_rank(column.name()).is_some());
    if let Some(list) = titled.min_by_key(|column| label_rank(column.name()).unwrap_or(usize::MAX)) {
        return Ok(vec![image.clone(), list.clone()]);
    }
    let may_be_class = |column: &&TypePtr| {
        let name = column.name();
        column.get_physical_type() != PhysicalType::BYTE_ARRAY && could_be_labels(name) && name_rank(name).is_none()
    };
    let classes: Vec<_> = plain().filter(may_be_class).collect();
    ensure!(classes.len() > 1, no_labels(path));
    Ok([image].into_iter().chain(classes).cloned().collect())
}

fn no_labels(path: &Path) -> NoLabels {
    NoLabels(format!("{} has no column called `label` with each image's class", path.display()))
}

fn check_compression(reader: &Reader) -> Result<()> {
    for chunk in reader.metadata().row_groups().iter().flat_map(|group| group.columns()) {
        let method = match chunk.compression() {
            Compression::BROTLI(_) => "Brotli",
            Compression::LZO => "LZO",
            _ => continue,
        };
        bail!("it is compressed with {method}, which is not read. Write it again with compression=\"zstd\"");
    }
    Ok(())
}

fn text_of(cell: &Field) -> String {
    match cell {
        Field::Str(text) => text.clone(),
        Field::Null => String::new(),
        Field::ListInternal(list) => Value::from_iter(list.elements().iter().map(text_of)).to_string(),
        number => number.to_string(),
    }
}

fn read_shard(path: &Path, collection: &mut Collection) -> Result<()> {
    let reader = open(path)?;
    let features = features(&reader)?;
    let columns = choose_columns(&reader, &features, path)?;
    check_compression(&reader)?;
    let names: Option<Vec<String>> = match &columns[1..] {
        [label] => feature(&features, label)["names"]
            .as_array()
            .map(|names| names.iter().map(|name| canonical(name.as_str().unwrap_or_default())).collect()),
        classes => Some(classes.iter().map(|class| canonical(class.name())).collect()),
    };
    ensure!(
        collection.containers.is_empty() || names == collection.declared_names,
        "it names other classes than {} does; keep each data set in a folder of its own",
        collection.place.display()
    );
    collection.declared_names = names;

    let schema_name = reader.metadata().file_metadata().schema().name();
    let projection = Type::group_type_builder(schema_name).with_fields(columns).build()?;
    let mut copy = ImageCopy::new(path, collection)?;
    let rows = RowIter::from_file(Some(projection), &reader).context(DAMAGED)?.with_batch_size(BATCH_ROWS);
    for (number, row) in rows.enumerate() {
        let [(_, image), labels @ ..] = &row.context(DAMAGED)?.into_columns()[..] else { bail!(DAMAGED) };
        let label = match labels {
            [(_, label)] => text_of(label),
            cells => {
                let marks: Option<Vec<bool>> = cells.iter().map(|(_, cell)| one_hot::mark(&text_of(cell))).collect();
                one_hot::label(&marks.ok_or_else(|| no_labels(path))?)
            }
        };
        match bytes_and_name(image) {
            (Some(bytes), name) => {
                let by_number = || format!("{}:{number}", path.file_name().unwrap_or_default().display());
                collection.add(&name.map_or_else(by_number, String::from), &label, copy.append(bytes)?)?;
            }
            (None, Some(name)) => {
                let folder = path.parent().unwrap_or(path);
                ensure!(
                    folder.join(name).is_file(),
                    "row {number} has only the path of its image, {name}, and that is not there. Write the shard \
                     again with its images in it"
                );
                let location = collection.in_folder(folder);
                collection.add(name, &label, location)?;
            }
            (None, None) => bail!("row {number} has no image; take it out"),
        }
    }
    copy.finish()
}

fn bytes_and_name(image: &Field) -> (Option<&[u8]>, Option<&str>) {
    match image {
        Field::Bytes(bytes) => (Some(bytes.data()), None),
        Field::Group(parts) => {
            let part = |wanted: &str| parts.get_column_iter().find(|(name, _)| *name == wanted).map(|(_, part)| part);
            let name = if let Some(Field::Str(name)) = part("path") { Some(name.as_str()) } else { None };
            (part("bytes").and_then(|bytes| bytes_and_name(bytes).0), name)
        }
        _ => (None, None),
    }
}

/// A shard's images, one after another in a temporary file. Shuffling needs random access, which Parquet lacks.
struct ImageCopy {
    file: BufWriter<File>,
    container: u32,
    len: u64,
}

impl ImageCopy {
    const NO_ROOM: &str = "cannot unpack its images; set TMPDIR to a folder with room for them";

    fn new(shard: &Path, collection: &mut Collection) -> Result<Self> {
        let (copy, file) = Unpacked::new().context(Self::NO_ROOM)?;
        let container = collection.next_container();
        collection.containers.push(Container::Shard { path: shard.to_owned(), copy: Some(copy) });
        Ok(Self { file: BufWriter::new(file), container, len: 0 })
    }

    fn append(&mut self, image: &[u8]) -> Result<Location> {
        ensure!(image.len() as u64 <= MAX_FILE_BYTES, "an image in it is over the limit of 256 MiB");
        self.file.write_all(image).context(Self::NO_ROOM)?;
        let location = Location { container: self.container, offset: self.len, len: image.len() as u32 };
        self.len += image.len() as u64;
        Ok(location)
    }

    fn finish(mut self) -> Result<()> {
        self.file.flush().context(Self::NO_ROOM)
    }
}
