//! Small text files, as editors and spreadsheets save them.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};

/// The largest class list or configuration file that is read.
pub const MAX_BYTES: u64 = 16 << 20;

/// Decodes UTF-8 or UTF-16, with a byte-order mark or without, or else Windows-1252.
/// Every line ending becomes `\n`.
pub fn decode(bytes: &[u8]) -> String {
    let guess: &Encoding = match bytes {
        [1..=255, 0, ..] => UTF_16LE,
        [0, 1..=255, ..] => UTF_16BE,
        _ if std::str::from_utf8(bytes).is_ok() => UTF_8,
        _ => WINDOWS_1252,
    };
    let (text, _, _) = guess.decode(bytes);
    if text.contains('\r') { text.replace("\r\n", "\n").replace('\r', "\n") } else { text.into_owned() }
}

pub fn read(path: &Path) -> Result<String> {
    let is_address = path.to_string_lossy().contains("://") && !path.exists();
    ensure!(!is_address, "it must be a local file, not an address; download it first");
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {}; check the path", path.display()))?;
    ensure!(
        bytes.len() as u64 <= MAX_BYTES,
        "{} is larger than {} MiB, the limit for a text file; check the path",
        path.display(),
        MAX_BYTES >> 20
    );
    Ok(decode(&bytes))
}

/// As [`read`], from a bucket too.
pub fn read_from_disk_or_bucket(path: &Path) -> Result<String> {
    if !dawnwatch_storage::is_url(path) {
        return read(path);
    }
    let (folder, name) = dawnwatch_storage::open_parent(path)?;
    let bytes = folder.read(&name, MAX_BYTES)?;
    Ok(decode(&bytes.with_context(|| format!("{} does not exist; check the path", path.display()))?))
}

/// The cell of a one-column table: without spaces, quotes, or empty cells after it.
pub fn only_cell(line: &str) -> &str {
    let cell = line.trim().trim_end_matches([',', ';', '\t', ' ']);
    cell.strip_prefix('"').and_then(|cell| cell.strip_suffix('"')).unwrap_or(cell).trim()
}

/// A message without its middle, if what it quotes has made it too long to read. Its ends name the file and the remedy.
pub fn shortened(message: String) -> String {
    const MAX_BYTES: usize = 4000;
    const END_BYTES: usize = 400;
    if message.len() <= MAX_BYTES {
        return message;
    }
    let head = message.floor_char_boundary(END_BYTES);
    let tail = message.ceil_char_boundary(message.len() - END_BYTES);
    format!("{} [{} bytes left out] {}", &message[..head], tail - head, &message[tail..])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_encoding_gives_the_same_text() {
        let utf16 = |text: &str, order: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(order).collect();
        let saved: [Vec<u8>; 7] = [
            "café\nb\n".into(),
            "\u{feff}café\r\nb\r\n".into(),
            "café\rb\r".into(),
            b"caf\xe9\nb\n".into(),
            utf16("\u{feff}café\r\nb\r\n", u16::to_le_bytes),
            utf16("\u{feff}café\nb\n", u16::to_be_bytes),
            utf16("café\nb\n", u16::to_le_bytes),
        ];
        for bytes in saved {
            assert_eq!(decode(&bytes), "café\nb\n", "{bytes:?}");
        }
    }
}
