//! Any image classifier in ONNX. It runs as our graph if it can, and otherwise on `rten`.

mod fallback;

use anyhow::{Result, bail, ensure};
use dawnwatch_core::config::{ImageSize, InputShape, LUMA};
use dawnwatch_formats::onnx::{Bytes, ExternalFile, ExternalFiles, Model};
use dawnwatch_graph::onnx::{self as importer, ImageInput, ImportError, Imported};
use dawnwatch_models::checkpoint::weights::{ReadError, hash_all, read_file, read_parts};
use dawnwatch_models::checkpoint::{FormatError, MAX_BYTES, parts};
use dawnwatch_storage::{Storage, local_path};

use super::ending::Ending;
use super::graph::Planner;
use super::output::{self, Converted};
use crate::classifier::Classifier;
use fallback::{Origin, Rten};

const MAX_FIXED_BATCH: usize = 4096;

pub struct Onnx {
    /// The file, whose weights `model` shares.
    bytes: Bytes,
    model: Model,
    files: ExternalFiles,
    pub input: ImageInput,
    origin: Origin,
}

/// A classifier whose logits are a model's first output, as it is.
pub struct Unconverted {
    pub classifier: Box<dyn Classifier>,
    /// What made it go to `rten`.
    pub fallback_cause: Option<String>,
}

impl Onnx {
    /// Also returns a hash of the file and its external data.
    pub fn read(storage: &dyn Storage, name: &str) -> Result<(Self, String), ReadError> {
        let bytes = Bytes::from(read_file(storage, name, MAX_BYTES)?);
        let model = Model::read(bytes.clone())?;
        let mut paths = Vec::new();
        for part in model.external_files() {
            paths.push(parts::beside(name, part)?);
        }
        let external = read_parts(storage, &paths)?;
        let hash = hash_all([&bytes[..]].into_iter().chain(external.iter().map(Vec::as_slice)));
        let origin = local_path(storage, name).map_or(Origin::Bucket, Origin::Disk);
        let external = external.into_iter().map(ExternalFile::whole).collect();
        Ok((Self::new(bytes, model, external, origin, InputShape::RGB_CHANNELS)?, hash))
    }

    /// A described network's graph, with the weights that it leaves out.
    pub fn with_weights(graph: &[u8], weights: Vec<Vec<f32>>, channels: usize) -> Result<Self, FormatError> {
        let bytes = Bytes::copy_from_slice(graph);
        Self::new(
            bytes.clone(),
            Model::read(bytes)?,
            vec![ExternalFile::of_tensors(weights)],
            Origin::Described,
            channels,
        )
    }

    /// `external` is in the order of the model's external files.
    fn new(
        bytes: Bytes,
        model: Model,
        external: Vec<ExternalFile>,
        origin: Origin,
        channels: usize,
    ) -> Result<Self, FormatError> {
        let names = model.external_files().into_iter().map(String::from);
        let files = names.zip(external).collect();
        model.check_tensors(&files)?;
        let input = ImageInput::taking(&model, channels)?;
        Ok(Self { bytes, model, files, input, origin })
    }

    pub fn check_size(&self, size: ImageSize) -> Result<()> {
        let ImageInput { height, width, .. } = self.input;
        if [height.unwrap_or(size.height), width.unwrap_or(size.width)] != size.sides() {
            bail!(
                "its input is fixed at {}×{} pixels, but it is to be scored at {size}. Export it at that size or with a \
                 dynamic height and width, or change --phases or --image_size",
                height.unwrap_or(size.height),
                width.unwrap_or(size.width)
            );
        }
        Ok(())
    }

    pub fn import(&self, shape: InputShape) -> Result<Imported, ImportError> {
        importer::import(&self.model, &self.files, &self.input, shape.dims(), LUMA)
    }

    pub fn into_classifier(self, planner: &mut Planner, shape: InputShape) -> Result<Converted> {
        let ending = Ending::of(&self.model);
        let Unconverted { classifier, fallback_cause } = self.into_unconverted(planner, shape)?;
        if let Some(cause) = fallback_cause {
            planner.log_fallback(&cause);
        }
        Converted::new(classifier, ending, shape)
    }

    pub fn into_unconverted(self, planner: &mut Planner, shape: InputShape) -> Result<Unconverted> {
        self.check_size(shape.size)?;
        let (taken, given) = (self.input.channels.count(), shape.channels);
        ensure!(taken == given || (taken, given) == (1, 3), "it takes {taken} channels, but the images have {given}");
        ensure!(
            self.input.batch <= Some(MAX_FIXED_BATCH),
            "its batch is fixed above the limit of {MAX_FIXED_BATCH}; export it with a dynamic one"
        );
        let imported = self.import(shape);
        let Self { bytes, model, files, input, origin } = self;
        let is_ranged_by_batch = model.graph.nodes.iter().any(|node| node.operator == "DynamicQuantizeLinear");
        drop(model);
        match imported {
            Ok(Imported { graph, weights, images, output_shape }) => {
                drop((bytes, files));
                output::check_shape(&output_shape, images)?;
                Ok(Unconverted {
                    classifier: Box::new(planner.classifier(graph, weights, images)?),
                    fallback_cause: None,
                })
            }
            Err(ImportError::Unsupported(cause)) => {
                let rten = fallback::load(bytes.into(), files, origin);
                // That operator rounds each image by the range of its whole batch.
                let largest_batch = if is_ranged_by_batch { 1 } else { planner.largest_batch };
                let rten = rten.and_then(|model| Rten::new(model, input, shape, largest_batch));
                let rten =
                    rten.map_err(|error| error.context(format!("our graph cannot take {cause}. Nor can rten run it")))?;
                Ok(Unconverted { classifier: Box::new(rten), fallback_cause: Some(cause) })
            }
            Err(too_large) => bail!("{too_large}; check the export, or score it with --eval_command"),
        }
    }
}
