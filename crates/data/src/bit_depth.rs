//! Pixels of more than 8 bits a channel or of inks, and the bytes that Pillow's `convert("RGB")` makes of them. It
//! clips grey at 255, and keeps the upper byte of colour.

use std::io::Cursor;

use image::codecs::pnm::PnmDecoder;
use image::metadata::Orientation;
use image::{DynamicImage, GrayImage, ImageDecoder, ImageFormat, RgbImage};
use tiff::decoder::{Decoder, DecodingResult};
use tiff::tags::Tag;

/// Places in a PNG's header.
const PNG_BITS: usize = 24;
const PNG_COLOUR_TYPE: usize = 25;
const PNG_GREY: u8 = 0;
const TIFF_BLACK_IS_ZERO: u16 = 1;

/// Whether a file has more than 8 bits a channel.
pub fn is_deep(bytes: &[u8]) -> bool {
    match image::guess_format(bytes) {
        Ok(ImageFormat::Png) => bytes.get(PNG_BITS) == Some(&16),
        Ok(ImageFormat::Tiff) => {
            let colour = Decoder::new(Cursor::new(bytes)).and_then(|mut decoder| decoder.colortype());
            colour.is_ok_and(|colour| colour.bit_depth() > 8)
        }
        Ok(ImageFormat::Pnm) => PnmDecoder::new(bytes)
            .is_ok_and(|decoder| decoder.color_type().bytes_per_pixel() > decoder.color_type().channel_count()),
        _ => false,
    }
}

/// A grey TIFF of 16 or 32 bits, signed or floating too, which the `image` crate does not read. `None` for any other.
pub fn clipped_grey_tiff(bytes: &[u8]) -> Option<DynamicImage> {
    fn clipped<T: Into<f64>>(values: Vec<T>) -> Vec<u8> {
        values.into_iter().map(|value| value.into() as u8).collect()
    }
    let mut decoder = Decoder::new(Cursor::new(bytes)).ok()?;
    let is_grey = matches!(decoder.colortype().ok()?, tiff::ColorType::Gray(16 | 32));
    if !is_grey || decoder.get_tag_unsigned::<u16>(Tag::PhotometricInterpretation).ok()? != TIFF_BLACK_IS_ZERO {
        return None;
    }
    let (width, height) = decoder.dimensions().ok()?;
    let orientation = decoder.get_tag_unsigned(Tag::Orientation).ok().and_then(Orientation::from_exif);
    let values = match decoder.read_image().ok()? {
        DecodingResult::U16(values) => clipped(values),
        DecodingResult::I16(values) => clipped(values),
        DecodingResult::U32(values) => clipped(values.into_iter().map(u32::cast_signed).collect()),
        DecodingResult::I32(values) => clipped(values),
        DecodingResult::F32(values) => clipped(values),
        _ => return None,
    };
    let mut image = DynamicImage::from(GrayImage::from_raw(width, height, values).filter(|grey| !grey.is_empty())?);
    image.apply_orientation(orientation.unwrap_or(Orientation::NoTransforms));
    Some(image)
}

/// A CMYK TIFF of 8 bits, rounded as by Pillow, where the `image` crate cuts the fraction off. `None` for any other.
pub fn cmyk_tiff(bytes: &[u8]) -> Option<DynamicImage> {
    let mut decoder = Decoder::new(Cursor::new(bytes)).ok()?;
    if decoder.colortype().ok()? != tiff::ColorType::CMYK(8) {
        return None;
    }
    let (width, height) = decoder.dimensions().ok()?;
    let orientation = decoder.get_tag_unsigned(Tag::Orientation).ok().and_then(Orientation::from_exif);
    let DecodingResult::U8(inks) = decoder.read_image().ok()? else { return None };
    let light = |ink: u8, black: u8| ((u32::from(255 - ink) * u32::from(255 - black) + 127) / 255) as u8;
    let values = inks.as_chunks().0.iter().flat_map(|&[c, m, y, black]| [c, m, y].map(|ink| light(ink, black)));
    let rgb = RgbImage::from_raw(width, height, values.collect()).filter(|rgb| !rgb.is_empty())?;
    let mut image = DynamicImage::from(rgb);
    image.apply_orientation(orientation.unwrap_or(Orientation::NoTransforms));
    Some(image)
}

/// `image` was decoded from `bytes`. `None` if Pillow reads no such file, or reads it in yet another way.
pub fn as_pillow_converts(image: &DynamicImage, format: ImageFormat, bytes: &[u8]) -> Option<RgbImage> {
    let to_byte: fn(u16) -> u8 = match (format, image) {
        // The header tells, because a transparent value has been decoded as a channel of alpha.
        (ImageFormat::Png, _) if bytes.get(PNG_COLOUR_TYPE) == Some(&PNG_GREY) => |value| value.min(255) as u8,
        (ImageFormat::Pnm, DynamicImage::ImageLuma16(_)) => |value| value.min(255) as u8,
        (ImageFormat::Pnm, _) => return Some(image.to_rgb8()),
        (ImageFormat::Png, _) | (_, DynamicImage::ImageRgb16(_) | DynamicImage::ImageRgba16(_)) => {
            |value| (value >> 8) as u8
        }
        _ => return None,
    };
    let (values, channels) = (image.as_flat_samples_u16()?.samples, usize::from(image.color().channel_count()));
    let colours = if image.color().has_color() { [0, 1, 2] } else { [0; 3] };
    let bytes = values.chunks(channels).flat_map(|pixel| colours.map(|channel| to_byte(pixel[channel])));
    RgbImage::from_raw(image.width(), image.height(), bytes.collect())
}
