//! The Python version of CIFAR-10 and CIFAR-100: pickled dictionaries, with the images in a NumPy array.

use std::borrow::Cow;

use crate::error::FormatError;
use crate::pickle::{Id, Object, Pickle};

/// Three planes of 32 by 32.
pub const IMAGE_BYTES: usize = 3 * 32 * 32;

pub struct Batch<'a> {
    /// One image after another.
    pub pixels: Cow<'a, [u8]>,
    pub labels: Vec<usize>,
}

pub fn read_batch(mut bytes: &[u8]) -> Result<Batch<'_>, FormatError> {
    let pickle = Pickle::parse(&mut bytes).map_err(FormatError::damaged)?;
    let labels = entry(&pickle, &["labels", "fine_labels"])
        .and_then(|list| pickle.items(list).iter().map(|&label| pickle.unsigned(label)).collect::<Option<Vec<_>>>())
        .filter(|labels| !labels.is_empty())
        .ok_or_else(|| FormatError::unsuitable("it has no list of labels"))?;
    let pixels = entry(&pickle, &["data"])
        .and_then(|array| rows_of_bytes(&pickle, array, labels.len()))
        .ok_or_else(|| FormatError::unsuitable(format!("its `data` is not {IMAGE_BYTES} bytes for each label")))?;
    Ok(Batch { pixels, labels })
}

/// From `batches.meta` or `meta`.
pub fn read_class_names(mut bytes: &[u8]) -> Option<Vec<String>> {
    let pickle = Pickle::parse(&mut bytes).ok()?;
    let names = pickle.items(entry(&pickle, &["label_names", "fine_label_names"])?);
    names.iter().map(|&name| Some(String::from_utf8_lossy(pickle.name(name)?).into_owned())).collect()
}

/// The value of the first of `keys` that the dictionary has.
fn entry(pickle: &Pickle, keys: &[&str]) -> Option<Id> {
    let Object::Instance { keys_and_values, .. } = &pickle.objects[pickle.root] else { return None };
    let (pairs, _) = keys_and_values.as_chunks::<2>();
    let value_of = |key: &&str| pairs.iter().find(|[name, _]| pickle.name(*name) == Some(key.as_bytes()));
    keys.iter().find_map(value_of).map(|[_, value]| *value)
}

fn rows_of_bytes<'a>(pickle: &Pickle<'a>, array: Id, rows: usize) -> Option<Cow<'a, [u8]>> {
    let Object::Instance { call: Some([_, arguments]), state, .. } = pickle.objects[array] else { return None };
    let (shape, element, is_by_column, content) =
        match (state.map(|state| pickle.items(state)), pickle.items(arguments)) {
            (Some(&[_version, shape, element, order, content]), _) => {
                (shape, element, matches!(pickle.objects[order], Object::Bool(true) | Object::Integer(1)), content)
            }
            // From protocol 5 on.
            (None, &[content, element, shape, order, ..]) => (shape, element, pickle.name(order)? == b"F", content),
            _ => return None,
        };
    let Object::Instance { call: Some([_, element]), .. } = pickle.objects[element] else { return None };
    let sides = pickle.items(shape).iter().map(|&side| pickle.unsigned(side));
    let content = pickle.name(content)?;
    let fits = pickle.name(*pickle.items(element).first()?)? == b"u1"
        && sides.eq([Some(rows), Some(IMAGE_BYTES)])
        && rows.checked_mul(IMAGE_BYTES) == Some(content.len());
    let by_row = || (0..content.len()).map(|at| content[at % IMAGE_BYTES * rows + at / IMAGE_BYTES]).collect();
    fits.then(|| if is_by_column { Cow::Owned(by_row()) } else { Cow::Borrowed(content) })
}

#[cfg(test)]
mod tests {
    use dawnwatch_testing::{damaged, seeded};
    use proptest::prelude::*;

    use super::*;

    fn batch() -> Vec<u8> {
        let start = b"\x80\x02}(U\x06labels]K\x07aU\x04datacnumpy.core.multiarray\n_reconstruct\n)R\
            (K\x01K\x01M\x00\x0c\x86cnumpy\ndtype\nU\x02u1\x85R\x89T\x00\x0c\x00\x00";
        [&start[..], &[9; IMAGE_BYTES], b"tbu."].concat()
    }

    #[test]
    fn a_batch_has_bytes_for_each_label() {
        let bytes = batch();
        let Batch { pixels, labels } = read_batch(&bytes).unwrap();
        assert_eq!((&pixels[..], &labels[..]), (&[9; IMAGE_BYTES][..], &[7][..]));
    }

    proptest! {
        #![proptest_config(seeded(400))]

        #[test]
        fn a_damaged_batch_is_refused_or_whole(bytes in damaged(batch())) {
            prop_assert!(read_batch(&bytes).map_or(true, |batch| batch.pixels.len() == batch.labels.len() * IMAGE_BYTES));
        }
    }
}
