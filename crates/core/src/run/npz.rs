//! NumPy's archives of arrays.

use std::io::{Cursor, Read};

use anyhow::Result;
use npyz::{AutoSerialize, DType, Deserialize, NpyFile, WriteOptions, WriterBuilder};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

const MAX_ARRAY_BYTES: u64 = 1 << 30;

pub struct Writer(ZipWriter<Cursor<Vec<u8>>>);

impl Writer {
    pub fn new() -> Self {
        Self(ZipWriter::new(Cursor::new(Vec::new())))
    }

    /// Floats hardly shrink, and take long to try.
    fn put(&mut self, name: &str, bytes: &[u8], shrinks: bool) -> Result<()> {
        let (method, level) =
            if shrinks { (CompressionMethod::Deflated, Some(1)) } else { (CompressionMethod::Stored, None) };
        let options = SimpleFileOptions::default().compression_method(method).compression_level(level);
        self.0.start_file(format!("{name}.npy"), options)?;
        Ok(std::io::Write::write_all(&mut self.0, bytes)?)
    }

    pub fn add<T: AutoSerialize>(
        &mut self,
        name: &str,
        shape: &[usize],
        values: impl Iterator<Item = T>,
    ) -> Result<()> {
        let (shape, mut bytes) = (Vec::from_iter(shape.iter().map(|&extent| extent as u64)), Vec::new());
        let mut array = WriteOptions::new().default_dtype().shape(&shape).writer(&mut bytes).begin_nd()?;
        array.extend(values)?;
        array.finish()?;
        self.put(name, &bytes, size_of::<T>() == 1)
    }

    /// As bytes in UTF-8, which take a quarter of the room of NumPy's strings.
    pub fn add_texts(&mut self, name: &str, texts: &[String]) -> Result<()> {
        let (width, mut bytes) = (texts.iter().map(String::len).fold(1, usize::max), Vec::new());
        let options = WriteOptions::<[u8]>::new().dtype(DType::Plain(format!("|S{width}").parse()?));
        let mut array = options.shape(&[texts.len() as u64]).writer(&mut bytes).begin_nd()?;
        texts.iter().try_for_each(|text| array.push(text.as_bytes()))?;
        array.finish()?;
        self.put(name, &bytes, true)
    }

    pub fn finish(self) -> Result<Vec<u8>> {
        Ok(self.0.finish()?.into_inner())
    }
}

pub struct Reader<'a>(ZipArchive<Cursor<&'a [u8]>>);

impl<'a> Reader<'a> {
    pub fn new(bytes: &'a [u8]) -> Result<Self> {
        Ok(Self(ZipArchive::new(Cursor::new(bytes))?))
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.index_for_name(&format!("{name}.npy")).is_some()
    }

    pub fn values<T: Deserialize>(&mut self, name: &str) -> Result<Vec<T>> {
        let mut bytes = Vec::new();
        self.0.by_name(&format!("{name}.npy"))?.take(MAX_ARRAY_BYTES).read_to_end(&mut bytes)?;
        Ok(NpyFile::new(&bytes[..])?.into_vec()?)
    }

    pub fn texts(&mut self, name: &str) -> Result<Vec<String>> {
        self.values::<Vec<u8>>(name)?.into_iter().map(|bytes| Ok(String::from_utf8(bytes)?)).collect()
    }
}
