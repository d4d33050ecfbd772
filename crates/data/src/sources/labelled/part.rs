//! One part of a data set, as it was found and once it is read.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::collection::Collection;
use super::{parquet, webdataset};

pub enum Part {
    ClassFolders(PathBuf),
    /// A table has to be read to tell which parts it has rows of.
    Rows(Box<Collection>),
    Tars(Vec<PathBuf>),
    Parquet(Vec<PathBuf>),
    /// It is there, and this is why it cannot be used.
    Unusable(anyhow::Error),
}

pub enum LoadedPart {
    ClassFolders(PathBuf),
    Collection(Box<Collection>),
}

impl Part {
    pub fn of_rows(rows: Result<Collection>) -> Self {
        rows.map_or_else(Self::Unusable, |collection| Self::Rows(Box::new(collection)))
    }

    pub fn load(self) -> Result<LoadedPart> {
        let collection = match self {
            Self::ClassFolders(folder) => return Ok(LoadedPart::ClassFolders(folder)),
            Self::Rows(collection) => collection,
            Self::Tars(shards) => Box::new(webdataset::read(&shards)?),
            Self::Parquet(shards) => Box::new(parquet::read(&shards)?),
            Self::Unusable(error) => return Err(error),
        };
        Ok(LoadedPart::Collection(collection))
    }

    pub fn rows(&self) -> Option<&Collection> {
        if let Self::Rows(collection) = self { Some(collection) } else { None }
    }
}

impl LoadedPart {
    pub fn place(&self) -> &Path {
        match self {
            Self::ClassFolders(folder) => folder,
            Self::Collection(collection) => &collection.place,
        }
    }

    pub fn collection_mut(&mut self) -> Option<&mut Collection> {
        if let Self::Collection(collection) = self { Some(collection) } else { None }
    }

    pub fn collection(&self) -> Option<&Collection> {
        if let Self::Collection(collection) = self { Some(collection) } else { None }
    }
}
