//! An image's values as bytes, without loss. Most pipelines leave at most 256 different values in a channel.

use std::collections::HashMap;

const LONGEST_LIST: usize = 1 << 16;
/// In all channels together. It bounds the memory.
pub const MOST_LISTED: usize = 1 << 21;
const RECENT_BITS: u32 = 13;

/// The lists only grow, so the images that are written stay valid.
pub struct Encoder {
    /// The bits of each channel's values, in the order in which they were met.
    pub lists: Vec<Vec<u32>>,
    /// By channel and bits.
    places: HashMap<u64, u16>,
    /// Some of those again, where looking is several times as fast.
    recent: Vec<(u64, u16)>,
    codes: Vec<u16>,
}

impl Encoder {
    pub fn new(channels: usize) -> Self {
        Self {
            lists: vec![Vec::new(); channels],
            places: HashMap::new(),
            recent: vec![(u64::MAX, 0); 1 << RECENT_BITS],
            codes: Vec::new(),
        }
    }

    /// Replaces the content of `bytes`.
    pub fn encode(&mut self, planes: &[f32], bytes: &mut Vec<u8>) {
        bytes.clear();
        let mut codes = std::mem::take(&mut self.codes);
        codes.resize(planes.len(), 0);
        if self.look_up(planes, &mut codes).is_none() {
            bytes.extend_from_slice(bytemuck::cast_slice(planes));
        } else if codes.iter().fold(0, |all, code| all | code) <= u8::MAX.into() {
            bytes.extend(codes.iter().map(|&code| code as u8));
        } else {
            bytes.extend_from_slice(bytemuck::cast_slice(&codes));
        }
        self.codes = codes;
    }

    /// `None` if a list is full.
    fn look_up(&mut self, planes: &[f32], codes: &mut [u16]) -> Option<()> {
        let area = planes.len() / self.lists.len();
        for (channel, (plane, codes)) in planes.chunks(area).zip(codes.chunks_mut(area)).enumerate() {
            for (value, code) in plane.iter().zip(codes) {
                let key = (channel as u64) << u32::BITS | u64::from(value.to_bits());
                let slot = (key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - RECENT_BITS)) as usize;
                if self.recent[slot].0 != key {
                    self.recent[slot] = (key, self.place_of(channel, key)?);
                }
                *code = self.recent[slot].1;
            }
        }
        Some(())
    }

    #[cold]
    fn place_of(&mut self, channel: usize, key: u64) -> Option<u16> {
        if let Some(&place) = self.places.get(&key) {
            return Some(place);
        }
        let list = &mut self.lists[channel];
        if list.len() == LONGEST_LIST || self.places.len() == MOST_LISTED {
            return None;
        }
        let place = list.len() as u16;
        list.push(key as u32);
        self.places.insert(key, place);
        Some(place)
    }
}

/// A place beyond its list gives a value that the image's checksum then refuses.
pub fn decode(bytes: &[u8], value_bytes: usize, lists: &[Vec<f32>]) -> Vec<f32> {
    if value_bytes == size_of::<f32>() {
        return bytemuck::pod_collect_to_vec(bytes);
    }
    let mut planes = Vec::with_capacity(bytes.len() / value_bytes);
    for (plane, list) in bytes.chunks(bytes.len() / lists.len()).zip(lists) {
        let value = |place: usize| list.get(place).copied().unwrap_or(f32::MAX);
        match value_bytes {
            1 => planes.extend(plane.iter().map(|&place| value(place.into()))),
            _ => planes.extend(plane.as_chunks().0.iter().map(|&place| value(u16::from_le_bytes(place).into()))),
        }
    }
    planes
}
