//! Small text files, as editors and spreadsheets save them.

use std::collections::HashSet;
use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};

/// The largest class list or configuration file that is read.
pub const MAX_BYTES: u64 = 16 << 20;
/// The detector is slow, and needs no more.
const WORDS_FOR_DETECTION: usize = 1000;

/// Decodes UTF-8, UTF-16, or the code page that the text looks like. Every line ending becomes `\n`.
pub fn decode(bytes: &[u8]) -> String {
    decode_and_name(bytes).0
}

/// As [`decode`], for a file that may hold names. A code page is only a guess, so the log says which was taken.
pub fn decode_file(bytes: &[u8], place: impl Display) -> String {
    let (text, encoding) = decode_and_name(bytes);
    if encoding.output_encoding() != UTF_8 {
        log::warn!("{place} is not UTF-8, and is read as {}; if a name looks wrong, save it as UTF-8", encoding.name());
    }
    text
}

fn decode_and_name(bytes: &[u8]) -> (String, &'static Encoding) {
    // A byte-order mark overrules this.
    let guess = match bytes {
        // `chardetng` does not look for UTF-16.
        [1..=255, 0, ..] => UTF_16LE,
        [0, 1..=255, ..] => UTF_16BE,
        _ if str::from_utf8(bytes).is_ok() => UTF_8,
        _ => code_page(bytes),
    };
    let (text, encoding, _) = guess.decode(bytes);
    (if text.contains('\r') { text.replace("\r\n", "\n").replace('\r', "\n") } else { text.into_owned() }, encoding)
}

fn code_page(bytes: &[u8]) -> &'static Encoding {
    let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
    // A label that is on every row is no more evidence than it was the first time.
    let mut seen = HashSet::new();
    let words = bytes.split_inclusive(|&byte| byte < b'@').filter(|word| !word.is_ascii() && seen.insert(*word));
    for word in words.take(WORDS_FOR_DETECTION) {
        detector.feed(word, false);
    }
    detector.feed(&[], true);
    // A few names say little, so they are taken to come from a Western country unless they clearly do not.
    detector.guess(Some(b"fr"), Utf8Detection::Deny)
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
    Ok(decode_file(&bytes, path.display()))
}

/// As [`read`], from a bucket too.
pub fn read_from_disk_or_bucket(path: &Path) -> Result<String> {
    if !dawnwatch_storage::is_url(path) {
        return read(path);
    }
    let (folder, name) = dawnwatch_storage::open_parent(path)?;
    let bytes = folder.read(&name, MAX_BYTES)?;
    let bytes = bytes.with_context(|| format!("{} does not exist; check the path", path.display()))?;
    Ok(decode_file(&bytes, path.display()))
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

    /// As Excel saves a table of labels in each country.
    #[test]
    fn names_in_a_code_page_come_out_as_they_were_typed() {
        let western = "café|crème brûlée|jalapeño|piñata|Größe|Käse|Fußball|açaí|maçã|pão|smørrebrød|blåbær|Citroën|\
                       naïve|città|caffè|così|Škoda|œuf|cœur|5 µm|20°C|m²|men’s|a – b|€5|£5|Île|À la|niño|ñu|ñandú|\
                       Ärmel|Öl|þorn|père|forêt|tiramisù|Nº 1|Pokémon|½|×2|©|åk|røye|æble|ragoût|limón|pêssego|limões";
        let others = [
            ("windows-1251", "кошка\nсобака\nлошадь"),
            ("windows-1253", "γάτα\nσκύλος\nάλογο"),
            ("shift_jis", "ねこ\nいぬ\n飛行機"),
            ("gbk", "飞机\n汽车\n青蛙\n卡车"),
            ("euc-kr", "고양이\n강아지\n비행기"),
        ];
        let mut misread = Vec::new();
        for (label, names) in western.split('|').map(|name| ("windows-1252", name)).chain(others) {
            let text = format!("dog\n{names}\n").repeat(200);
            let read = decode(&Encoding::for_label(label.as_bytes()).unwrap().encode(&text).0);
            misread.extend((read != text).then_some(names));
        }
        assert_eq!(misread, [""; 0]);
    }
}
