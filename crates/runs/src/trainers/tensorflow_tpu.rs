//! tensorflow/tpu's ResNet script. Its checkpoints record only their step, but its source fixes the rest.

use anyhow::Result;
use dawnwatch_core::config::{ImageSize, Origin, Preprocessing, Sourced};
use dawnwatch_models::checkpoint::Kind;
use dawnwatch_storage::{Entry, Storage};
use serde_json::Value;

use super::interface::{Conventions, EpochSize, FoundRecord, Places, RecordedTransform, RunRecord, Trainer};

const NAME: &str = "tensorflow/tpu's script";
const IMAGE_SIZE: ImageSize = ImageSize::square(224);
/// Its flags' defaults, which our ImageNet recipes share.
pub const IMAGENET_EPOCH: EpochSize = EpochSize { images: 1_281_167, batch: 1024 };

pub struct TensorflowTpu;

impl Trainer for TensorflowTpu {
    fn name(&self) -> &'static str {
        NAME
    }

    fn ignores_stop(&self) -> bool {
        true
    }

    fn conventions(&self) -> Conventions {
        Conventions { streamed_epoch: Some(IMAGENET_EPOCH), ..Conventions::UNSIGNED }
    }

    /// Our own trainer names its checkpoints in this way too.
    fn checkpoint_names(&self, extension: &str, _any_format: bool) -> Vec<String> {
        vec![format!(r"model\.ckpt-(?<step>\d+){extension}")]
    }

    fn find_record(&self, _storage: &dyn Storage, file: &Entry) -> Result<FoundRecord> {
        let is_bundle = Kind::of(&file.name) == Kind::TensorFlow;
        Ok(if is_bundle { FoundRecord::Whole(Value::Null) } else { FoundRecord::NotItsFile })
    }

    fn describe(&self, _record: &Value, _places: Places) -> Result<RunRecord> {
        Ok(RunRecord {
            architecture: Some(Sourced::recorded("tensorflow/tpu's ResNet".to_owned(), "its variables' names")),
            transform: RecordedTransform::of(Preprocessing::TPU, Some(IMAGE_SIZE), &Origin::Recorded(NAME.into())),
            ..RunRecord::default()
        })
    }
}
