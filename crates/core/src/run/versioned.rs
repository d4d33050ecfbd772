//! The JSON files of a model directory, each of which says its format's version.

use serde::Deserialize;
use serde::de::DeserializeOwned;

/// The version of every JSON file in the directory. A new optional field does not raise it.
const FORMAT_VERSION: u32 = 1;
pub const MAX_JSON_BYTES: u64 = 64 << 20;

#[derive(Debug, thiserror::Error)]
pub enum JsonError {
    #[error("it is damaged ({0})")]
    Damaged(#[from] serde_json::Error),
    #[error("it has format version {0}, and this release reads up to {FORMAT_VERSION}; upgrade dawnwatch")]
    Newer(u32),
}

/// Looks at the version first, so that a later format is not mistaken for damage.
pub fn parse_versioned<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, JsonError> {
    #[derive(Deserialize)]
    struct Versioned {
        format_version: u32,
    }

    let text = crate::config::text::decode(bytes);
    match serde_json::from_str::<Versioned>(&text)?.format_version {
        version if version > FORMAT_VERSION => Err(JsonError::Newer(version)),
        _ => Ok(serde_json::from_str(&text)?),
    }
}

/// `value`'s fields after a `format_version`.
pub fn versioned<T: serde::Serialize>(value: &T) -> impl serde::Serialize {
    #[derive(serde::Serialize)]
    struct Versioned<'a, T> {
        format_version: u32,
        #[serde(flatten)]
        value: &'a T,
    }

    Versioned { format_version: FORMAT_VERSION, value }
}
