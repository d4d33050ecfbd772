//! Whose loader a folder of classes is read like.

use std::path::Path;

use crate::decode::Decoding;
use crate::files::has_extension_among;

const TORCHVISION: [&str; 9] = ["jpg", "jpeg", "png", "ppm", "bmp", "pgm", "tif", "tiff", "webp"];
const TIMM: [&str; 3] = ["jpg", "jpeg", "png"];
const KERAS: [&str; 5] = ["jpg", "jpeg", "png", "bmp", "gif"];
const HUGGING_FACE: [&str; 61] = [
    "jpg", "jpeg", "png", "apng", "blp", "bmp", "bufr", "bw", "cur", "dcx", "dds", "dib", "emf", "eps", "fit", "fits",
    "flc", "fli", "ftc", "ftu", "gbr", "gif", "grib", "icb", "icns", "ico", "iim", "im", "j2c", "j2k", "jfif", "jp2",
    "jpc", "jpe", "jpf", "jpx", "mpeg", "mpg", "msp", "pbm", "pcd", "pcx", "pgm", "pnm", "ppm", "ps", "psd", "pxr",
    "ras", "rgb", "rgba", "sgi", "tga", "tif", "tiff", "vda", "vst", "webp", "wmf", "xbm", "xpm",
];

/// Decides which files are images, their classes, their order and their pixels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum FolderRule {
    /// Our own trainer's: every image that is not hidden, in the class of its top folder.
    #[default]
    Dawnwatch,
    /// The same images, but it is told where the usual loaders would read others.
    Unknown,
    /// `ImageFolder`, to which nothing is hidden.
    Torchvision,
    /// An image's class is its own folder, at any depth. Classes are in natural order, which ignores letter case and
    /// puts `c2` before `c10`.
    Timm,
    /// Classes that are not in the map are left out.
    TimmWithClassMap,
    /// `image_dataset_from_directory`, which takes no hidden folder for a class, and follows no link within one.
    Keras,
    /// `imagefolder` in `datasets`. An image's class is its own folder. It skips what is hidden, and linked folders.
    HuggingFace,
}

impl FolderRule {
    pub(crate) const LIBRARIES: [Self; 4] = [Self::Torchvision, Self::Timm, Self::Keras, Self::HuggingFace];

    pub(crate) fn loader_name(self) -> &'static str {
        match self {
            Self::Dawnwatch | Self::Unknown => "dawnwatch",
            Self::Torchvision => "torchvision",
            Self::Timm | Self::TimmWithClassMap => "timm",
            Self::Keras => "Keras",
            Self::HuggingFace => "Hugging Face's `datasets`",
        }
    }

    pub(crate) fn is_a_librarys(self) -> bool {
        !matches!(self, Self::Dawnwatch | Self::Unknown)
    }

    pub(crate) fn is_timms(self) -> bool {
        matches!(self, Self::Timm | Self::TimmWithClassMap)
    }

    pub(crate) fn labels_by_own_folder(self) -> bool {
        self.is_timms() || self == Self::HuggingFace
    }

    pub(crate) fn allows_extension(self, file: &Path) -> bool {
        match self {
            Self::Dawnwatch | Self::Unknown => true,
            Self::Torchvision => has_extension_among(file, &TORCHVISION),
            Self::Timm | Self::TimmWithClassMap => has_extension_among(file, &TIMM),
            Self::Keras => has_extension_among(file, &KERAS),
            Self::HuggingFace => has_extension_among(file, &HUGGING_FACE),
        }
    }

    /// Keras decodes with TensorFlow or with Pillow, and `datasets` leaves the conversion to the script.
    pub(crate) fn decoding(self) -> Decoding {
        match self {
            Self::Dawnwatch => Decoding::Dawnwatch,
            Self::Torchvision | Self::Timm | Self::TimmWithClassMap => Decoding::Pillow,
            Self::Unknown | Self::Keras | Self::HuggingFace => Decoding::Unknown,
        }
    }

    /// For tables and shards, which no library's loader of folders has read.
    pub(crate) fn decoding_outside_folders(self) -> Decoding {
        if self == Self::Dawnwatch { Decoding::Dawnwatch } else { Decoding::Unknown }
    }
}
