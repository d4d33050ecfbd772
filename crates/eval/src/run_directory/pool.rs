//! What the runs of one process have in common.

use crate::engines::Plans;
use crate::engines::described::Descriptions;
use crate::scoring::ImagePool;
use crate::settings::Settings;

#[derive(Clone, Default)]
pub struct Pool {
    pub images: ImagePool,
    pub descriptions: Descriptions,
    pub plans: Plans,
}

impl Pool {
    pub fn new(settings: &Settings) -> Self {
        Self { images: ImagePool::new(settings.run.data.cache_bytes), ..Self::default() }
    }
}
