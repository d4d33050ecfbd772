//! Image files to RGB pixels. The content decides the format, and not the name.

use std::io::Cursor;

use image::{DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader, Limits, RgbImage};

use crate::bit_depth::{as_pillow_converts, clipped_grey_tiff, cmyk_tiff, is_deep};

pub const MAX_FILE_BYTES: u64 = 256 << 20;
const MAX_PIXELS: u64 = 128_000_000;

const CONVERT: &str = "convert it to JPEG or PNG, as with Pillow's Image.open(OLD).convert('RGB').save('NEW.png')";
/// Formats that Pillow or its plug-ins read and we do not, by their first bytes.
const OTHER_FORMATS: [(&[u8], &str); 6] = [
    (b"\0\0\0\x0cjP  ", "JPEG 2000"),
    (b"\xff\x4f\xff\x51", "JPEG 2000"),
    (b"\0\0\0\x0cJXL ", "JPEG XL"),
    (b"\xff\x0a", "JPEG XL"),
    (b"8BPS", "Photoshop's format"),
    (b"DDS ", "DDS"),
];

/// Whose way an image of more than 8 bits a channel becomes bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decoding {
    /// Our own trainer's, which scales the whole range.
    Dawnwatch,
    /// `convert("RGB")`.
    Pillow,
    /// Such an image is refused.
    Unknown,
}

#[derive(Debug, thiserror::Error)]
pub enum DecodeError {
    #[error("the file is empty")]
    Empty,
    #[error("{0} is not supported; {CONVERT}")]
    Unsupported(&'static str),
    #[error("this kind of {format} is not supported ({cause}); {CONVERT}")]
    UnsupportedKind { format: String, cause: String },
    #[error("it is not a JPEG, PNG, WebP, BMP, GIF, TIFF, PNM, ICO or QOI image; if it is an image, {CONVERT}")]
    Unknown,
    #[error("{0}×{1} is over the limit of 128 megapixels")]
    TooLarge(u32, u32),
    #[error(
        "it has more than 8 bits a channel, and the run does not say what its trainer made of those. Save the \
         validation images as 8-bit PNG files, converted as the trainer converts them, or score with --eval_command"
    )]
    TooDeep,
    #[error("it has no pixels")]
    NoPixels,
    #[error("the JPEG is cut short")]
    Truncated,
    #[error("{0}")]
    Damaged(ImageError),
}

impl DecodeError {
    fn of(error: ImageError, format: ImageFormat) -> Self {
        let cause = match &error {
            ImageError::Unsupported(unsupported) => unsupported.to_string(),
            // The decoder takes a sound icon without transparency for a damaged one.
            ImageError::Decoding(_) if format == ImageFormat::Ico => error.to_string(),
            _ => return Self::Damaged(error),
        };
        let cause = cause.trim_end_matches('.').to_owned();
        Self::UnsupportedKind { format: format!("{format:?}").to_uppercase(), cause }
    }
}

fn format_of(bytes: &[u8]) -> Result<ImageFormat, DecodeError> {
    if bytes.is_empty() {
        return Err(DecodeError::Empty);
    }
    if let Some((_, name)) = OTHER_FORMATS.iter().find(|(start, _)| bytes.starts_with(start)) {
        return Err(DecodeError::Unsupported(name));
    }
    match bytes.get(4..12) {
        Some(b"ftypheic" | b"ftypheix" | b"ftyphevc" | b"ftypmif1" | b"ftypmsf1") => {
            Err(DecodeError::Unsupported("HEIC"))
        }
        Some(b"ftypavif") => Err(DecodeError::Unsupported("AVIF")),
        _ => image::guess_format(bytes).ok().filter(ImageFormat::reading_enabled).ok_or(DecodeError::Unknown),
    }
}

/// Whether these first bytes make a file of any name one of a folder's images, even if it cannot be decoded. Runs keep
/// a fingerprint of those, so no format can be added here.
pub fn looks_like_image(start: &[u8]) -> bool {
    match format_of(start) {
        Ok(format) => ![ImageFormat::Ico, ImageFormat::Qoi].contains(&format),
        Err(error) => matches!(error, DecodeError::Unsupported("HEIC" | "AVIF")),
    }
}

/// Whether the end marker follows the first scan. The decoder would fill a missing part with grey.
fn jpeg_is_whole(bytes: &[u8]) -> bool {
    const START_OF_SCAN: u8 = 0xda;
    const END_OF_IMAGE: [u8; 2] = [0xff, 0xd9];
    let mut at = 2;
    while let Some(&[first, marker, len_high, len_low]) = bytes.get(at..at + 4) {
        match (first, marker) {
            (0xff, START_OF_SCAN) => return memchr::memmem::rfind(&bytes[at..], &END_OF_IMAGE).is_some(),
            // Segments are skipped whole, because one may hold a thumbnail with markers of its own.
            (0xff, 0xc0..=0xfe) => at += 2 + usize::from(u16::from_be_bytes([len_high, len_low])),
            _ => at += 1,
        }
    }
    false
}

/// Grey is repeated, alpha dropped, and CMYK converted.
pub fn decode(bytes: &[u8], exif_transpose: bool, decoding: Decoding) -> Result<RgbImage, DecodeError> {
    let format = format_of(bytes)?;
    // Pillow and OpenCV both turn a TIFF without being asked.
    let turns = exif_transpose || (format == ImageFormat::Tiff && decoding != Decoding::Dawnwatch);
    if decoding != Decoding::Dawnwatch
        && format == ImageFormat::Tiff
        && let Some(image) = cmyk_tiff(bytes)
    {
        return Ok(into_rgb(image));
    }
    if decoding == Decoding::Dawnwatch || !is_deep(bytes) {
        return read(bytes, format, turns).map(into_rgb);
    }
    if decoding == Decoding::Unknown {
        return Err(DecodeError::TooDeep);
    }
    match clipped_grey_tiff(bytes) {
        Some(grey) => Ok(into_rgb(grey)),
        None => as_pillow_converts(&read(bytes, format, turns)?, format, bytes).ok_or(DecodeError::TooDeep),
    }
}

fn read(bytes: &[u8], format: ImageFormat, exif_transpose: bool) -> Result<DynamicImage, DecodeError> {
    if format == ImageFormat::Jpeg && !jpeg_is_whole(bytes) {
        return Err(DecodeError::Truncated);
    }
    let mut reader = ImageReader::with_format(Cursor::new(bytes), format);
    let mut limits = Limits::default();
    limits.max_alloc = Some(8 * MAX_PIXELS);
    reader.limits(limits);
    let mut decoder = reader.into_decoder().map_err(|error| DecodeError::of(error, format))?;
    let (width, height) = decoder.dimensions();
    let pixels = u64::from(width) * u64::from(height);
    if pixels == 0 {
        return Err(DecodeError::NoPixels);
    }
    if pixels > MAX_PIXELS {
        return Err(DecodeError::TooLarge(width, height));
    }
    let orientation = if exif_transpose { decoder.orientation().ok() } else { None };
    let mut image = DynamicImage::from_decoder(decoder).map_err(|error| DecodeError::of(error, format))?;
    if let Some(orientation) = orientation {
        image.apply_orientation(orientation);
    }
    Ok(image)
}

fn into_rgb(image: DynamicImage) -> RgbImage {
    match image {
        // `into_rgb8` would go through a colour-space conversion, many times slower.
        DynamicImage::ImageLuma8(grey) => {
            RgbImage::from_fn(grey.width(), grey.height(), |x, y| [grey[(x, y)].0[0]; 3].into())
        }
        other => other.into_rgb8(),
    }
}

#[cfg(test)]
pub fn encoded(format: ImageFormat) -> Vec<u8> {
    let mut bytes = Cursor::new(Vec::new());
    RgbImage::from_fn(9, 7, |x, y| [x as u8 * 20, y as u8 * 30, 99].into()).write_to(&mut bytes, format).unwrap();
    bytes.into_inner()
}

#[cfg(test)]
mod tests {
    use dawnwatch_testing::{damaged, seeded};
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn each_refusal_names_its_cause() {
        let decode = |bytes: &[u8], turns| decode(bytes, turns, Decoding::Unknown);
        let jpeg = encoded(ImageFormat::Jpeg);
        assert_eq!(decode(&[&jpeg[..], b"trailer"].concat(), true).unwrap().dimensions(), (9, 7));
        assert!(matches!(decode(&jpeg[..jpeg.len() - 9], true), Err(DecodeError::Truncated)));
        assert!(matches!(decode(b"", true), Err(DecodeError::Empty)));
        assert!(matches!(decode(b"<html></html>", true), Err(DecodeError::Unknown)));
        assert!(matches!(decode(b"\0\0\0\x18ftypheic\0\0", true), Err(DecodeError::Unsupported("HEIC"))));
        assert!(matches!(decode(b"P6 20000 20000 255 ", true), Err(DecodeError::TooLarge(20000, 20000))));
        assert!(matches!(decode(b"P5 1 1 4095 ab", true), Err(DecodeError::TooDeep)));
    }

    fn scan(format: ImageFormat) -> Vec<u8> {
        let mut bytes = Cursor::new(Vec::new());
        DynamicImage::new_luma16(5, 4).write_to(&mut bytes, format).unwrap();
        bytes.into_inner()
    }

    proptest! {
        #![proptest_config(seeded(600))]

        #[test]
        fn a_damaged_image_is_refused_or_has_pixels(
            bytes in prop_oneof![
                damaged(encoded(ImageFormat::Jpeg)),
                damaged(encoded(ImageFormat::Png)),
                damaged(encoded(ImageFormat::WebP)),
                damaged(encoded(ImageFormat::Bmp)),
                damaged(scan(ImageFormat::Png)),
                damaged(scan(ImageFormat::Tiff)),
            ],
        ) {
            prop_assert!(decode(&bytes, true, Decoding::Pillow).map_or(true, |image| !image.is_empty()));
        }
    }
}
