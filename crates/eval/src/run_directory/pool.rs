//! What the runs of one process have in common.

use dawnwatch_data::Shelves;

use crate::engines::described::Descriptions;
use crate::engines::{Beginnings, Plans};
use crate::scoring::ImagePool;
use crate::settings::Settings;

#[derive(Clone, Default)]
pub struct Pool {
    pub images: ImagePool,
    pub descriptions: Descriptions,
    pub plans: Plans,
    pub beginnings: Beginnings,
}

impl Pool {
    pub fn new(settings: &Settings) -> Self {
        let shelves = Shelves::in_cache();
        let images = ImagePool::new(settings.run.data.cache_bytes).with_shelves(shelves.clone());
        Self { images, beginnings: Beginnings::new(shelves), ..Self::default() }
    }
}
